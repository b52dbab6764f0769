"""The `dlctl runs` command, which lists the runs under runs/."""

from __future__ import annotations

from typing import Annotated

import typer

from dlctl.cli.options import JsonOption, ModeOption
from dlctl.cli.render.console import make_console, print_json


def runs(
    tag: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="List only runs that have this tag.")
    ] = None,
    status: Annotated[
        list[str] | None,
        typer.Option(metavar="STATUS", help="List only runs with this status, like succeeded."),
    ] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Sort by this metric, the best first.")
    ] = None,
    mode: ModeOption = None,
    json: JsonOption = False,
) -> None:
    """List the runs under runs/.

    The most recently active run comes last. This command connects to no host, but may ask Slurm.
    """
    from dlctl.cli.render.run_list import print_runs
    from dlctl.launch.list_runs import list_runs

    found = list_runs(tag or [], status or [], sort, mode)
    if json:
        print_json([run.result.to_json() for run in found])
    elif found:
        print_runs(make_console(stderr=False), found, sort)
    elif tag or status:
        make_console(stderr=False).print("No run matches. `dlctl runs` lists them all.")
    else:
        make_console(stderr=False).print("There are no runs under runs/. `dlctl train` makes one.")
