"""The `dlctl plan` command, which measures the ways to run and lists the fastest first."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dlctl.cli import options
from dlctl.cli.render.console import make_console, print_json


def plan(
    run_file: Annotated[Path, typer.Argument(metavar="RUN_FILE", hidden=True)],
    cluster: options.ClusterOption = None,
    hosts: options.HostsOption = None,
    overrides: options.SetOption = None,
    env: options.EnvOption = None,
    accept_new_host_keys: options.AcceptKeysOption = False,
    json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Measure which way to run is the fastest on your hosts.

    This times a few steps of RUN_FILE's model on one host and on several, and the links between
    them. It keeps nothing, and ends on the command to type.

    \b
    Example:
      dlctl plan run.yaml --hosts gpu1,gpu2
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.plan_table import plan_progress, print_plan
    from dlctl.planning.api import Planner

    planner = Planner(
        run_file, cluster=cluster, hosts=hosts, overrides=overrides or (), env=env or ()
    )
    console, connector = make_console(stderr=json), make_connector(accept_new_host_keys)
    with plan_progress(connector) as on_phase:
        result = planner.run(connector, on_phase)
    print_plan(console, result)
    if json:
        print_json(result.to_json())
