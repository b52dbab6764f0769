"""The dlctl command, and the one place that turns errors into output and exit codes."""

from __future__ import annotations

import gc
import io
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

import dlctl
from dlctl.cli.attach import attach
from dlctl.cli.clean import clean
from dlctl.cli.cluster import cluster
from dlctl.cli.init import init
from dlctl.cli.logs import logs
from dlctl.cli.memory_report import memory_report
from dlctl.cli.render import github
from dlctl.cli.render.console import print_error, print_json
from dlctl.cli.report import report
from dlctl.cli.runs import runs
from dlctl.cli.schema import schema
from dlctl.cli.serve import serve
from dlctl.cli.status import status
from dlctl.cli.stop import stop
from dlctl.cli.train import train
from dlctl.cli.usage import usage_error
from dlctl.errors import DlctlError, StoppedError
from dlctl.records.result import RunResult

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for each in (
    init,
    train,
    memory_report,
    serve,
    runs,
    status,
    logs,
    attach,
    stop,
    report,
    clean,
    schema,
):
    app.command(each.__name__.replace("_", "-"))(each)
app.add_typer(cluster, name="cluster")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dlctl {dlctl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch models on the SSH machines you already have."""


def _without_flag_types(command: Any) -> Any:
    """typer's help shows <bool> after a flag, as if it took a value."""
    for parameter in command.params:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _without_flag_types(inner)
    return command


def _stop(number: int, _frame: object) -> NoReturn:
    raise StoppedError.from_signal(number)


def main() -> NoReturn:
    gc.set_threshold(50_000)  # importing makes many objects and little garbage
    # paramiko would spend 0.1 s importing it, for a feature that `ssh -G` stands in for.
    sys.modules.setdefault("invoke", None)  # type: ignore[arg-type]
    arguments = sys.argv[1:] or ["--help"]
    for_script: list[str] = []
    if arguments[0] == "train" and "--" in arguments:
        dashes = arguments.index("--")
        arguments, for_script = arguments[:dashes], arguments[dashes + 1 :]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the letters of a user's name
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    error: DlctlError
    try:
        command = _without_flag_types(typer.main.get_command(app))
        sys.exit(command(arguments, prog_name="dlctl", standalone_mode=False, obj=for_script))
    except DlctlError as known:
        error = known
    except typer.TyperException as usage:
        error = usage_error(usage, arguments)
    result = error.result or RunResult.never_started(error)
    if "--json" in arguments:
        print_json(result.to_json())
    with github.workflow_commands_disabled(sys.stderr):
        print_error(error)
    github.annotate_error(error)
    if arguments[0] in ("train", "attach"):
        github.write_step_summary(result)
    sys.exit(error.exit_code)
