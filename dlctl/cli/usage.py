"""Turns a command line that cannot be parsed into an error, with hints for common mistakes."""

from __future__ import annotations

import re
from collections.abc import Sequence

import typer

from dlctl.errors import SpecError

_COMMAND_HINTS = {
    "resume": "continue a run with: dlctl train --resume RUN",
    **dict.fromkeys(["run", "launch", "submit", "finetune"], "start a run with: dlctl train FILE"),
    **dict.fromkeys(["ls", "list"], "list the runs with: dlctl runs"),
    **dict.fromkeys(["kill", "cancel"], "end a run with: dlctl stop RUN"),
    **dict.fromkeys(["chat", "predict"], "try a trained model with: dlctl serve RUN"),
}
_SETTING_OF_FLAG = {
    "--lr": "optimizer.args.lr=1e-3",
    "--learning-rate": "optimizer.args.lr=1e-3",
    "--epochs": "training.epochs=3",
    "--steps": "training.steps=100",
    "--batch-size": "training.batch_size=64",
    "--seed": "training.seed=1",
    "--device": "training.device=cpu",
}


def usage_error(usage: typer.TyperException, arguments: Sequence[str]) -> SpecError:
    """Convert typer's exception to an error that exits with 2."""
    context, message = getattr(usage, "ctx", None), usage.format_message()
    command = context.command_path if context else "dlctl"
    if hint := _hint(command, message, arguments):
        message = message.partition(" (Possible options")[0]  # They are only spelt alike.
    return SpecError(message, hint, f"see `{command} --help`")


def _hint(command: str, message: str, arguments: Sequence[str]) -> str:
    has_script = any(each.endswith(".py") or each == "-m" for each in arguments)
    unknown = re.match(r"No such option: (\S+)", message)
    flag = unknown[1].replace("_", "-") if unknown else ""
    if command == "dlctl" and "No such command" in message:
        return _COMMAND_HINTS.get(arguments[0], "")
    if command == "dlctl serve" and flag == "--host":
        return "the address to listen on is --bind"
    if "extra argument" in message and "--hosts" in arguments and not has_script:
        return "join hosts by commas, like --hosts gpu1,gpu2"
    if command != "dlctl train":
        return ""
    if flag == "--host":
        return "did you mean --hosts?"
    if has_script:
        return "a script's own arguments go after --"
    if setting := _SETTING_OF_FLAG.get(flag):
        return f"that is a setting of the run file; change it like --set {setting}"
    if flag and "Possible options" not in message:
        return "a run file's settings are changed like --set training.batch_size=64"
    return ""
