"""Turns a command line that cannot be parsed into an error, with hints for common mistakes."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from dlctl.errors import SpecError


def usage_error(usage: typer.TyperException, arguments: Sequence[str]) -> SpecError:
    """Convert typer's exception to an error that exits with 2."""
    context, message = getattr(usage, "ctx", None), usage.format_message()
    command = context.command_path if context else "dlctl"
    return SpecError(message, _hint(command, message, arguments), f"see `{command} --help`")


def _hint(command: str, message: str, arguments: Sequence[str]) -> str:
    has_script = any(each.endswith(".py") or each == "-m" for each in arguments)
    if command == "dlctl serve" and "--host " in f"{message} ":
        return "the address to listen on is --bind"
    if "extra argument" in message and "--hosts" in arguments and not has_script:
        return "join hosts by commas, like --hosts gpu1,gpu2"
    if command == "dlctl train" and has_script:
        return "a script's own arguments go after --"
    if command == "dlctl train" and "No such option" in message:
        return "a run file's settings are changed like --set training.batch_size=64"
    return ""
