"""Asks the person at the terminal, from whichever thread is logging in."""

from __future__ import annotations

import atexit
import contextlib
import getpass
import os
import sys
import termios
import threading
from collections.abc import Iterator

from rich.live import Live
from rich.spinner import Spinner

from dlctl.backends.connector import Connector
from dlctl.cli.render.console import make_console, plain


class Prompter:
    def __init__(self) -> None:
        self.live: Live | None = None
        """The display that has to make way."""
        self._turn = threading.RLock()
        self._modes = termios.tcgetattr(sys.stdin)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._turn:
            live = self.live if self.live and self.live.is_started else None
            if live:
                live.stop()
            atexit.register(self._echo_again)  # Ctrl-C ends the process under a waiting thread
            try:
                yield
            finally:
                atexit.unregister(self._echo_again)
                if live and live is self.live:
                    live.start()

    def confirm(self, question: str) -> bool:
        print(f"{plain(question).plain} [y/N] ", end="", file=sys.stderr, flush=True)
        # Not sys.stdin, whose lock this thread would hold while the interpreter exits.
        return os.read(sys.stdin.fileno(), 1024).strip().lower() in (b"y", b"yes")

    def secret(self, question: str) -> str:
        try:
            return getpass.getpass(plain(question).plain)
        except EOFError:
            return ""

    def _echo_again(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSANOW, self._modes)


def make_dialer(accept_new_keys: bool = False) -> Connector:
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    return Connector(Prompter() if has_terminal else None, accept_new_keys=accept_new_keys)


@contextlib.contextmanager
def pausable_live(live: Live, dialer: Connector) -> Iterator[None]:
    prompter = dialer.prompter if isinstance(dialer.prompter, Prompter) else None
    with live:
        if prompter:
            prompter.live = live
        try:
            yield
        finally:
            if prompter:
                prompter.live = None


def spinner(words: str, dialer: Connector) -> contextlib.AbstractContextManager[None]:
    if not (console := make_console(stderr=True)).is_interactive:
        return contextlib.nullcontext()
    return pausable_live(Live(Spinner("dots", words), console=console, transient=True), dialer)
