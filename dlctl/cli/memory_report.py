"""The `dlctl memory-report` command, which predicts a run's memory use."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from dlctl.cli.options import ClusterOption, JsonOption, ModuleOption, NprocOption, SetOption
from dlctl.cli.render.console import (
    make_console,
    plain,
    print_json,
    print_next_commands,
    print_warning,
)
from dlctl.errors import SpecError


def memory_report(
    context: typer.Context,
    run_file: Annotated[
        Path | None, typer.Argument(metavar="RUN_FILE | SCRIPT.py [-- ARGS]", hidden=True)
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use this batch size for each worker.")
    ] = None,
    mode: Annotated[
        Literal["training", "inference"],
        typer.Option(metavar="training|inference", help="Report on this kind of step."),
    ] = "training",
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        typer.Option(metavar="cpu|cuda", help="Report on this device. cuda needs no GPU here."),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Assume that each device has this much, like 24GiB."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Assume this many workers on one host, as for sharding."),
    ] = None,
    nproc_per_node: NprocOption = None,
    module: ModuleOption = False,
    cluster: ClusterOption = None,
    overrides: SetOption = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also run real steps, and show their measured peak.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as one offline page.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict a run's memory use, and whether it fits.

    RUN_FILE is a run file in YAML, JSON or TOML. SCRIPT.py is a script that was written for
    torchrun, and its first steps are traced with ARGS. This command connects to no host. It exits
    with 3 if the run does not fit, and then lists settings that would fit.
    """
    from dlctl.cli.render.memory_table import print_report, print_verdict
    from dlctl.launch.memory_report import memory_report as make_report

    args = list(context.obj or ())
    if run_file is None:  # a file name that starts with a dash comes after --
        if not args:
            raise SpecError("a RUN_FILE or a script is needed", "`dlctl init` writes a run file")
        run_file = Path(args.pop(0))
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
            workers=workers,
            module=module,
            args=args,
            nproc_per_node=nproc_per_node,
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
    # On a terminal, the error below repeats the verdict. A redirected report needs its own copy.
    if not as_json and not (report.fits is False and console.is_terminal):
        print_verdict(console, report)
    if report.fits is False:
        not_fitting = report.does_not_fit_error()
        not_fitting.result = report
        raise not_fitting
    if as_json:
        print_json(report.to_json())
    elif not module and mode == "training":
        words = ["dlctl", "train", str(run_file)]
        changes = (overrides or []) + ([f"training.batch_size={batch_size}"] if batch_size else [])
        words += [word for change in changes for word in ("--set", change)]
        for flag, value in ("--cluster", cluster), ("--nproc-per-node", nproc_per_node or workers):
            words += [flag, str(value)] if value else []
        print_next_commands(console, [(shlex.join(words + (["--", *args] if args else [])), "")])
