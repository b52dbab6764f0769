"""Asks the user SSH's questions on the terminal, and pauses any live display meanwhile."""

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
from dlctl.cli.render.verbose import log_printer


class TerminalPrompter:
    """Asks about host keys and passphrases. Any thread that is logging in may call it."""

    def __init__(self) -> None:
        self.live: Live | None = None
        """The live display to pause while a question is on the screen."""
        self._lock = threading.RLock()
        self._terminal_modes = termios.tcgetattr(sys.stdin)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._lock, log_printer.paused():
            live = self.live if self.live and self.live.is_started else None
            if live:
                live.stop()
            # Ctrl-C can end the process while this thread is in getpass, with echo turned off.
            atexit.register(self._restore_echo)
            try:
                yield
            finally:
                atexit.unregister(self._restore_echo)
                if live and live is self.live:
                    live.start()

    def confirm(self, question: str) -> bool:
        print(f"{plain(question).plain} [y/N] ", end="", file=sys.stderr, flush=True)
        # Reading sys.stdin would hold its lock, which the interpreter needs when it exits.
        return os.read(sys.stdin.fileno(), 1024).strip().lower() in (b"y", b"yes")

    def ask_secret(self, question: str) -> str:
        try:
            return getpass.getpass(plain(question).plain)
        except EOFError:
            return ""

    def _restore_echo(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSANOW, self._terminal_modes)


def make_connector(accept_new_keys: bool = False) -> Connector:
    """Make a connector that asks the user its questions, if there is a terminal."""
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    return Connector(TerminalPrompter() if has_terminal else None, accept_new_keys=accept_new_keys)


@contextlib.contextmanager
def pausable_live(live: Live, connector: Connector) -> Iterator[None]:
    """Show a live display, and let the connector pause it to ask a question."""
    prompter = connector.prompter if isinstance(connector.prompter, TerminalPrompter) else None
    with log_printer.above_live_display(live.console), live:
        if prompter:
            prompter.live = live
        try:
            yield
        finally:
            if prompter:
                prompter.live = None


def spinner(text: str, connector: Connector) -> contextlib.AbstractContextManager[None]:
    """Show a spinner with this text, if stderr is a terminal."""
    if not (console := make_console(stderr=True)).is_interactive:
        return contextlib.nullcontext()
    return pausable_live(Live(Spinner("dots", text), console=console, transient=True), connector)
