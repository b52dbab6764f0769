"""The `dlctl compare` command, which shows what differs between runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dlctl.cli.options import JsonOption
from dlctl.cli.render.console import make_console, plain, print_json, shell_path


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", hidden=True)],
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write one offline page with the runs' curves."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show how runs differ in their settings and results.

    Each RUN is a run folder, its name under runs/, or `latest`.
    """
    from dlctl.cli.render.comparison import print_comparison
    from dlctl.views.comparison import compare as compare_runs

    comparison, console = compare_runs(*runs), make_console(stderr=json)
    if html:
        comparison.write_html(html)
    if json:
        print_json(comparison.to_json())
    else:
        print_comparison(console, comparison)
    if html:
        console.print(plain(f"wrote {shell_path(html)}"), soft_wrap=True)
    elif not json:
        console.print("to see the curves, add --html compare.html")
