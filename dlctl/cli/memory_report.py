"""dlctl memory-report"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from dlctl.cli.options import ClusterOption, JsonOption, RunFileArgument, SetOption
from dlctl.cli.render.console import make_console, plain, print_json, print_warning
from dlctl.errors import SpecError


def memory_report(
    run_file: RunFileArgument,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Examples in each worker's batch.")
    ] = None,
    mode: Annotated[
        Literal["training", "inference"], typer.Option(help="The step to report on.")
    ] = "training",
    device: Annotated[
        Literal["cpu", "cuda"] | None, typer.Option(help="cuda needs no GPU on this machine.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory of each device, like 24GiB.")
    ] = None,
    cluster: ClusterOption = None,
    overrides: SetOption = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run real steps too, and show their peak.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report as one offline page.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say how much memory a run needs, and whether it fits. Connects to no host."""
    from dlctl.cli.render.memory_table import print_report, print_verdict
    from dlctl.memory.api import memory_report as make_report

    if html and (html.is_dir() or not html.parent.is_dir()):
        raise SpecError(f"--html {html}: cannot be written", "name a file in a folder that exists")
    console = make_console(stderr=as_json)
    with make_console(stderr=True).status("tracing the step"):
        report = make_report(
            run_file,
            batch_size=batch_size,
            mode=mode,
            device=device,
            budget=budget,
            cluster=cluster,
            overrides=overrides or (),
            verify=verify,
        )
    if not as_json:
        print_report(console, report)
    if html:
        from dlctl.views.memory_page import memory_page

        try:
            html.write_text(memory_page(report, str(run_file)), "utf-8", errors="replace")
        except OSError as error:
            raise SpecError(f"--html {html}: {error.strerror}") from None
        console.print(plain(f"wrote {html}"), soft_wrap=True)
    for warning in report.warnings:
        print_warning(warning)
    # On a terminal the error says the same, and a saved report must still end on its verdict.
    if not as_json and not (report.fits is False and console.is_terminal):
        print_verdict(console, report)
    if report.fits is False:
        refusal = report.does_not_fit_error()
        refusal.result = report
        raise refusal
    if as_json:
        print_json(report.to_json())
