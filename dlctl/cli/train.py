"""dlctl train"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dlctl.cli.options import (
    AcceptKeysOption,
    ClusterOption,
    EnvOption,
    HostsOption,
    JsonOption,
    SetOption,
)
from dlctl.cli.render import github
from dlctl.cli.render.console import make_console, print_json
from dlctl.errors import DlctlError, RequirementError
from dlctl.records.paths import display_path
from dlctl.records.result import RunResult

_SCRIPTS = "For a script"


def train(
    context: typer.Context,
    run_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="RUN_FILE|SCRIPT.py [-- ARGS]",
            help="A run file in YAML, JSON or TOML, or a script as torchrun takes it.",
        ),
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on with this run, from its checkpoint.")
    ] = None,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Resume with the project as it is now.")
    ] = False,
    cluster: ClusterOption = None,
    hosts: HostsOption = None,
    overrides: SetOption = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder, in place of runs/NAME-TIMESTAMP."),
    ] = None,
    env: EnvOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the plan; connect to nothing.")
    ] = False,
    no_memory_check: Annotated[
        bool, typer.Option("--no-memory-check", help="Start without checking that it fits.")
    ] = False,
    require_fit: Annotated[
        bool, typer.Option("--require-fit", help="Start only if it is known to fit.")
    ] = False,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="'METRIC>=NUMBER'", help="Exit with 5 unless the result meets this."),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once it has started, and leave it running.")
    ] = False,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
    module: Annotated[
        bool,
        typer.Option("--module", "-m", help="It is a module's name.", rich_help_panel=_SCRIPTS),
    ] = False,
    nproc_per_node: Annotated[
        str | None,
        typer.Option(metavar="N|gpu", help="Workers on each host, or one for each GPU."),
    ] = None,
    max_restarts: Annotated[
        int | None,
        typer.Option(metavar="N", help="Starts after a failure; 0.", rich_help_panel=_SCRIPTS),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="What it writes: copied to all hosts before a restart, and fetched at the end.",
            rich_help_panel=_SCRIPTS,
        ),
    ] = None,
) -> None:
    """Check that a run fits in memory, then train it on its cluster. Or run a torchrun script."""
    from dlctl.cli.prompts import make_dialer
    from dlctl.cli.render.display import run_display
    from dlctl.cli.render.summary import print_detached, print_plan, print_result
    from dlctl.launch.api import load_run
    from dlctl.launch.launcher import Launcher
    from dlctl.spec.load.script import script_flag_overrides

    args = list(context.obj or ())
    if args and run_file is None and resume is None:  # a name that starts with a dash
        run_file = Path(args.pop(0))
    changes = {"cluster": cluster, "hosts": hosts, "overrides": overrides or (), "env": env or ()}
    flags = script_flag_overrides(nproc_per_node, max_restarts, outputs or (), args)
    file, past = load_run(run_file, resume, update_code, module, flags=flags, **changes)
    check = not no_memory_check
    run = Launcher(
        file,
        run_dir=run_dir,
        memory_check=check,
        require_fit=require_fit,
        past=past,
        require=require or (),
    )
    console = make_console(stderr=json)
    try:
        if dry_run:
            plan = run.plan()
            print_plan(console, plan)
            result = plan.result()
        else:
            dialer = make_dialer(accept_new_host_keys)
            with run_display(console, dialer) as display:
                result = run.train(dialer, display, detach=detach)
            if display.state.has_ended:
                print_result(console, display.state, run_file)
            else:
                print_detached(console, display.state)
    except DlctlError as error:
        if isinstance(error, RequirementError):
            print_result(console, display.state, run_file)
        if not isinstance(error.result, RunResult):
            error.result = None
        elif error.result.run_dir and error.result.status == "failed":
            error.hints.append(
                f"the run's logs are in {display_path(error.result.run_dir / 'logs')}"
            )
        raise
    github.write_step_summary(result)
    if json:
        print_json(result.to_json())
