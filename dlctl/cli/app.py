"""The entry point of the dlctl command. It turns errors into messages and exit codes."""

from __future__ import annotations

import gc
import io
import signal
import sys
from typing import Annotated, NoReturn

import typer

import dlctl
from dlctl.cli.attach import attach
from dlctl.cli.clean import clean
from dlctl.cli.cluster import cluster
from dlctl.cli.compare import compare
from dlctl.cli.export import export
from dlctl.cli.init import init
from dlctl.cli.logs import logs
from dlctl.cli.memory_report import memory_report
from dlctl.cli.plan import plan
from dlctl.cli.ps import ps
from dlctl.cli.render import github
from dlctl.cli.render.console import print_error, print_json
from dlctl.cli.report import report
from dlctl.cli.runs import runs
from dlctl.cli.schema import schema
from dlctl.cli.serve import serve
from dlctl.cli.stacks import stacks
from dlctl.cli.status import status
from dlctl.cli.stop import stop
from dlctl.cli.sweep import sweep
from dlctl.cli.train import train
from dlctl.cli.usage import usage_error
from dlctl.errors import DlctlError, StoppedError
from dlctl.records.result import RunResult

_COMMANDS = (
    init,
    train,
    plan,
    sweep,
    memory_report,
    serve,
    export,
    ps,
    runs,
    compare,
    status,
    logs,
    stacks,
    attach,
    stop,
    report,
    clean,
    schema,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dlctl {dlctl.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Train PyTorch models on the SSH machines you already have.

    To start, run `dlctl init my-project`. Every command takes --help.
    """


def _make_app(only: str = "") -> typer.Typer:
    """Return the app. If `only` names a command, it lacks the others, which take 40 ms to build."""
    made = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # typer's rich help shows <bool> after a flag, as if it took a value
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    made.callback()(_options)
    commands = {command.__name__.replace("_", "-"): command for command in _COMMANDS}
    for name in [only] if only in commands else commands:
        made.command(name)(commands[name])
    if only not in commands:
        made.add_typer(cluster, name="cluster")
    return made


app = _make_app()


def _raise_stopped(number: int, _frame: object) -> NoReturn:
    raise StoppedError.from_signal(number)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its code."""
    gc.set_threshold(50_000)  # imports allocate many objects and leave little garbage
    # paramiko would spend 0.1 s importing invoke for `Match exec`, which `ssh -G` handles for us.
    sys.modules.setdefault("invoke", None)  # type: ignore[arg-type]
    arguments = sys.argv[1:] or ["help"]
    if arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    script_args: list[str] = []
    if arguments[0] in ("train", "sweep", "memory-report") and "--" in arguments:
        dashes = arguments.index("--")
        arguments, script_args = arguments[:dashes], arguments[dashes + 1 :]
    # The locale's encoding may lack characters that occur in the user's names and paths.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGINT, _raise_stopped)
    signal.signal(signal.SIGTERM, _raise_stopped)
    error: DlctlError
    try:
        command = typer.main.get_command(_make_app(only=arguments[0]))
        sys.exit(command(arguments, prog_name="dlctl", standalone_mode=False, obj=script_args))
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
