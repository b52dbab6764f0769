"""The `dlctl sweep` command, which trains every combination of some settings."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dlctl.cli import options
from dlctl.cli.render.console import make_console, print_json
from dlctl.errors import DlctlError


def sweep(
    context: typer.Context,
    run_file: Annotated[
        Path, typer.Argument(metavar="RUN_FILE | SCRIPT.py [-- ARGS]", hidden=True)
    ],
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=V1,V2", help="Try these values of a setting, or of a script's flag."
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Choose the best run by this metric.")
    ] = None,
    mode: options.ModeOption = None,
    hosts_per_run: Annotated[
        int | None, typer.Option(metavar="N", help="Give each variant N hosts, and not one.")
    ] = None,
    cluster: options.ClusterOption = None,
    hosts: options.HostsOption = None,
    nproc_per_node: options.NprocOption = None,
    gpus: options.GpusOption = None,
    wait: options.WaitOption = None,
    overrides: options.SetOption = None,
    env: options.EnvOption = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Put the run folders here, and not in runs/.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the variants are checked, and go on.")
    ] = False,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Submit a Slurm job for each variant.")
    ] = False,
    keep_warm: options.KeepWarmOption = None,
    dry_run: options.DryRunOption = False,
    no_memory_check: options.NoMemoryCheckOption = False,
    require_fit: options.RequireFitOption = False,
    budget: options.BudgetOption = None,
    require: options.RequireOption = None,
    max_restarts: options.MaxRestartsOption = None,
    module: options.ModuleOption = False,
    no_python: options.NoPythonOption = False,
    outputs: options.OutputsOption = None,
    accept_new_host_keys: options.AcceptKeysOption = False,
    json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Train every combination of some settings.

    RUN_FILE is a run file or a script, as for `dlctl train`. Each variant is an ordinary run on one
    host, or on --gpus N. As many run at once as the hosts allow. After Ctrl-C, the same command
    goes on where the sweep stopped.

    \b
    Examples:
      dlctl sweep run.yaml --hosts gpu1,gpu2 --vary optimizer.args.lr=1e-4,3e-4,1e-3
      dlctl sweep train.py --vary lr=1e-4,1e-3 --vary seed=1,2 -- --epochs 3
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.sweep_table import print_sweep, sweep_display
    from dlctl.launch.gpu_queue.request import GpuRequest
    from dlctl.spec.load.script import script_flag_overrides
    from dlctl.sweeps.api import Sweep
    from dlctl.sweeps.result import SweepResult

    flags = script_flag_overrides(
        nproc_per_node, max_restarts, outputs or (), context.obj or (), keep_warm
    )
    changes = {"cluster": cluster, "hosts": hosts, "overrides": overrides or (), "env": env or ()}
    checks = {"memory_check": not no_memory_check, "require_fit": require_fit, "budget": budget}
    planned = Sweep(
        run_file,
        vary or (),
        changes | {"flags": flags, "slurm": slurm, "module": module, "no_python": no_python},
        checks | {"require": require or ()},
        metric=metric,
        mode=mode,
        request=GpuRequest.parse(gpus, wait),
        hosts_per_run=hosts_per_run,
        run_dir=run_dir,
    )
    console = make_console(stderr=json, survive_broken_pipe=True)
    connector = make_connector(accept_new_host_keys)
    try:
        with sweep_display(console, connector, planned) as display:
            if dry_run:
                result = planned.plan()
            else:
                result = planned.run(connector, display.on_phase, display.on_update, detach)
    except DlctlError as error:
        if isinstance(error.result, SweepResult):
            print_sweep(console, planned, error.result, is_complete=False)
        raise
    print_sweep(console, planned, result, is_complete=True)
    if json:
        print_json(result.to_json())
