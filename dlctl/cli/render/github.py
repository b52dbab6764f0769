"""Writes a step summary and error annotations when dlctl runs in GitHub Actions."""

from __future__ import annotations

import contextlib
import html
import os
import re
import secrets
import sys
from collections.abc import Iterator
from typing import IO

from dlctl.cli.render.console import plain
from dlctl.errors import DlctlError
from dlctl.records.result import RunResult

_FILE_AND_LINE = re.compile(r"(.+?):([0-9]+): ")


def _is_in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextlib.contextmanager
def workflow_commands_disabled(file: IO[str]) -> Iterator[None]:
    """Stop the runner from obeying workflow commands, because a task may print any line."""
    token = secrets.token_hex(16)
    if _is_in_actions():
        print(f"::stop-commands::{token}", file=file, flush=True)
    try:
        yield
    finally:
        if _is_in_actions():
            print(f"::{token}::", file=file, flush=True)


def annotate_error(error: DlctlError) -> None:
    """Emit an annotation for each error, at its file and line if the message starts with one."""
    for each in (error, *error.others) if _is_in_actions() else ():
        where = ""
        if (location := _FILE_AND_LINE.match(each.message)) and os.path.isfile(location[1]):
            root = os.environ.get("GITHUB_WORKSPACE", ".")
            file = (
                _escape_command(os.path.relpath(location[1], root))
                .replace(":", "%3A")
                .replace(",", "%2C")
            )
            where = f" file={file},line={location[2]}"
        text = _escape_command("\n".join([each.message, *each.hints]))
        print(f"::error{where}::{text}", file=sys.stderr, flush=True)


def write_step_summary(result: RunResult) -> None:
    """Append the result to the step's summary page, if there is one."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    rows = {"steps": f"{result.steps:,}", "examples": f"{result.examples:,}"}
    rows = rows if result.steps else {}  # a script's steps and examples are unknown
    rows |= {"restarts": str(result.restarts)}
    rows |= {name: "not finite" if v is None else f"{v:.4g}" for name, v in result.metrics.items()}
    if best := result.best:
        rows["best step"] = f"{best['step']:,}"
        rows |= {f"best.{name}": f"{value:.4g}" for name, value in best["metrics"].items()}
    cells = "".join(
        f"<tr><td>{_escape_html(name)}</td><td>{value}</td></tr>" for name, value in rows.items()
    )
    messages = [str(result.error["message"])] if result.error else []
    messages += [*result.warnings, *result.advice]
    missed_requirement = result.status == "succeeded" and result.error
    blocks = [f"<h3>dlctl: {'failed' if missed_requirement else result.status}</h3>"]
    blocks += [f"<table>{cells}</table>"] if result.run_dir else []
    blocks += [f"<pre>{_escape_html(chr(10).join(messages))}</pre>"] if messages else []
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
        file.write("\n\n".join(blocks) + "\n\n")


def _escape_html(text: str) -> str:
    """Escape text and keep it on one line, so that GitHub does not read it as Markdown."""
    return html.escape(plain(text).plain).replace("\n", "&#10;")


def _escape_command(text: str) -> str:
    return plain(text).plain.replace("%", "%25").replace("\n", "%0A")
