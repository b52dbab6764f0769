"""Basic output: consoles, escaped text, JSON, warnings and errors."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from dlctl.errors import DlctlError, StoppedError
from dlctl.records.paths import display_path

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mKA]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_COMMAND = re.compile(r"(^ *|: |like )(dlctl|curl|pip|python) [a-z-]|(with|like) --")
_LABEL = re.compile(r" *(\w+: |\w+ {2,})?")

STATUS_STYLES = {
    "running": "cyan",
    "waiting": "yellow",
    "succeeded": "green",
    "failed": "red",
    "stopped": "yellow",
}


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {float('nan') if value is None else value:.4g}" for name, value in metrics.items()
    )


def plain(text: object, style: str = "") -> Text:
    """Make text that is safe to print: it has no markup and no terminal control codes."""
    return Text(without_control_codes(str(text)), style=style)


def without_control_codes(text: str) -> str:
    """Remove colour codes, and replace other control characters with their escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


def one_line(text: str) -> str:
    """Make text safe for a table's cell, where a line break could pass for another row."""
    return without_control_codes(text).replace("\n", "\\n").replace("\t", "\\t")


def shell_path(path: Path) -> str:
    """Shorten and quote a path, for a command that the user may paste into a shell."""
    return shlex.quote(display_path(path))


def train_arguments(spec: Path | None, hosts: str | None) -> list[str]:
    """Return the arguments for a suggested `dlctl train` on the hosts of this command."""
    from dlctl.spec.load.spec_file import is_run_file

    if spec:
        return [str(spec)] if is_run_file(spec) else ["RUN_FILE", "--cluster", str(spec)]
    return ["RUN_FILE", "--hosts", hosts] if hosts else ["RUN_FILE"]


class _PipeTolerantConsole(Console):
    def on_broken_pipe(self) -> None:
        """Discard all further output. By default, rich would exit."""
        self.quiet = True
        # Python flushes the stream when it exits, and a failure there would change the exit code.
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), self.file.fileno())


def make_console(*, stderr: bool, survive_broken_pipe: bool = False) -> Console:
    """Make a console. With --json, commands pass `stderr=True` to keep stdout for the JSON.

    If the reader closes the pipe, as `head` does, the command exits unless `survive_broken_pipe`.
    """
    stream = sys.stderr if stderr else sys.stdout
    # CI services set FORCE_COLOR, which would make rich redraw live views into their logs.
    interactive = None if stream.isatty() else False
    console_class = _PipeTolerantConsole if survive_broken_pipe else Console
    return console_class(
        stderr=stderr, markup=False, highlight=False, emoji=False, force_interactive=interactive
    )


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def print_wrapped(console: Console, lines: Iterable[Text]) -> None:
    """Print lines. A terminal gets long ones broken between words, unless they hold a command."""
    if console.is_terminal and console.is_interactive:
        lines = [
            part
            for text in lines
            for line in text.split(allow_blank=True)
            for part in _wrap(line, console.width)
        ]
    console.print(Text("\n").join(lines), soft_wrap=True)


def _wrap(line: Text, width: int) -> list[Text]:
    line.expand_tabs()
    text, label = line.plain.lstrip(" "), _LABEL.match(line.plain)
    if len(line) <= width or _COMMAND.search(line.plain) or not (label and text.strip()):
        return [line]
    first, *rest = textwrap.wrap(
        text,
        width,
        initial_indent=" " * (len(line) - len(text)),
        subsequent_indent=" " * (label.end() + 2 * (not label[1])),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line[: len(first)], *(Text(part, line.style) for part in rest)]


def print_next_commands(console: Console, commands: Sequence[tuple[str, str]]) -> None:
    """Suggest commands to type next, each with its purpose as a comment if there is room."""
    width = max(len(command) for command, _ in commands)
    console.print("\nnext:")
    for command, purpose in commands:
        remark = f"  # {purpose}" if purpose and width + len(purpose) + 6 <= console.width else ""
        line = Text.assemble("  ", plain(command.ljust(width if remark else 0)), (remark, "dim"))
        console.print(line, soft_wrap=True)


def warning_text(warning: str) -> Text:
    return Text.assemble(("warning: ", "bold yellow"), plain(warning))


def print_warning(warning: str) -> None:
    print_wrapped(make_console(stderr=True), [warning_text(warning)])


def print_error(error: DlctlError) -> None:
    console = make_console(stderr=True)
    errors = [error, *error.others]
    for each, following in zip(errors, [*error.others, None], strict=True):
        if each.traceback:
            console.print(plain(each.traceback.rstrip()), soft_wrap=True)
        label = "" if isinstance(each, StoppedError) else "error: "
        # Hosts often fail in the same way, and the remedy is then given once, after the last.
        hints = [] if following and following.hints == each.hints else each.hints
        heading = Text.assemble((label, "bold red"), plain(each.message))
        print_wrapped(console, [heading, *(plain(f"  {hint}") for hint in hints)])
