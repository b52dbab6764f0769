"""The `dlctl train` command, which starts or resumes a run file or a torchrun script."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dlctl.cli.options import (
    AcceptKeysOption,
    BudgetOption,
    ClusterOption,
    DryRunOption,
    EnvOption,
    GpusOption,
    HostsOption,
    JsonOption,
    KeepWarmOption,
    MaxRestartsOption,
    ModuleOption,
    NoMemoryCheckOption,
    NoPythonOption,
    NprocOption,
    OutputsOption,
    RequireFitOption,
    RequireOption,
    SetOption,
    VerboseOption,
    WaitOption,
)
from dlctl.cli.render import github
from dlctl.cli.render.console import make_console, print_json
from dlctl.errors import DlctlError, RequirementError
from dlctl.records.paths import display_path
from dlctl.records.result import RunResult


def train(
    context: typer.Context,
    run_file: Annotated[
        Path | None, typer.Argument(metavar="RUN_FILE | SCRIPT.py [-- ARGS]", hidden=True)
    ] = None,
    cluster: ClusterOption = None,
    hosts: HostsOption = None,
    nproc_per_node: NprocOption = None,
    gpus: GpusOption = None,
    wait: WaitOption = None,
    overrides: SetOption = None,
    env: EnvOption = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Use this run folder in place of runs/NAME-TIMESTAMP."),
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Continue this run from its latest checkpoint."),
    ] = None,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Resume with the project's current code.")
    ] = False,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Return once the run has started, and leave it running."),
    ] = False,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Run in the current Slurm job, or else submit one.")
    ] = False,
    keep_warm: KeepWarmOption = None,
    dry_run: DryRunOption = False,
    no_memory_check: NoMemoryCheckOption = False,
    require_fit: RequireFitOption = False,
    budget: BudgetOption = None,
    require: RequireOption = None,
    max_restarts: MaxRestartsOption = None,
    module: ModuleOption = False,
    no_python: NoPythonOption = False,
    outputs: OutputsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Train a run file, or run a torchrun script.

    RUN_FILE is a run file in YAML, JSON or TOML. dlctl checks that the run fits in memory, trains
    it on its cluster, and fetches the model. SCRIPT.py is a script that was written for torchrun,
    and ARGS are passed to it.

    \b
    Examples:
      dlctl train run.yaml --hosts gpu1,gpu2 --nproc-per-node gpu
      dlctl train train.py --hosts gpu1,gpu2 -- --lr 1e-3
      dlctl train --resume RUN
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.display import run_display
    from dlctl.cli.render.summary import print_detached, print_plan, print_result
    from dlctl.launch.api import load_run
    from dlctl.launch.start import make_launcher, refuse_if_queued
    from dlctl.spec.load.script import script_flag_overrides

    args = list(context.obj or ())
    if args and run_file is None and resume is None:  # a file name that starts with a dash
        run_file = Path(args.pop(0))
    changes = {"cluster": cluster, "hosts": hosts, "overrides": overrides or (), "env": env or ()}
    flags = script_flag_overrides(nproc_per_node, max_restarts, outputs or (), args, keep_warm)
    connector = make_connector(accept_new_host_keys)
    if resume is not None and run_file is None:
        refuse_if_queued(resume, connector)
    file, previous = load_run(
        run_file, resume, update_code, module, no_python, flags=flags, slurm=slurm, **changes
    )
    launcher = make_launcher(
        file,
        previous,
        slurm=slurm,
        detach=detach,
        gpus=gpus,
        wait=wait,
        run_dir=run_dir,
        memory_check=not no_memory_check,
        require_fit=require_fit,
        budget=budget,
        require=require or (),
    )
    console = make_console(stderr=json, survive_broken_pipe=True)
    try:
        if dry_run:
            plan = launcher.plan()
            print_plan(console, plan)
            result = plan.result()
        else:
            with run_display(console, connector) as display:
                result = launcher.train(connector, display, detach=detach)
            if display.state.has_ended:
                given = [("--cluster", cluster), ("--hosts", hosts)]
                given += [("--set", each) for each in overrides or ()]
                words = [word for flag, value in given if value for word in (flag, str(value))]
                print_result(console, display.state, run_file, words)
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
