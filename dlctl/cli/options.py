"""Arguments and options that several commands share.

Arguments are `hidden`, because typer would list each one with a raw type such as `<path>`. They
still appear in the usage line, and each command's docstring explains its own.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def _enable_verbose(context: typer.Context, is_verbose: bool) -> bool:
    """Print log lines until the command ends. So a command need not read its `verbose`."""
    if is_verbose:
        from dlctl.cli.render.verbose import log_printer
        from dlctl.records.debug_log import log_verbosely

        context.with_resource(log_verbosely(log_printer.print))
    return is_verbose


RunArgument = Annotated[str, typer.Argument(metavar="RUN", hidden=True)]
SpecArgument = Annotated[Path | None, typer.Argument(metavar="SPEC", hidden=True)]
ClusterOption = Annotated[
    Path | None,
    typer.Option(
        "--cluster", metavar="FILE", help="Use this cluster spec in place of the run file's."
    ),
]
HostsOption = Annotated[
    str | None,
    typer.Option("--hosts", metavar="H1,H2", help="Use these hosts, with one worker on each."),
]
NprocOption = Annotated[
    str | None,
    typer.Option(
        "--nproc-per-node",
        metavar="N|gpu|cpu|auto",
        help="Use N workers on each host, or one for each GPU or core.",
    ),
]
GpusOption = Annotated[
    int | None,
    typer.Option(
        "--gpus", metavar="N", help="Take N free GPUs, on as few of the hosts as possible."
    ),
]
WaitOption = Annotated[
    str | None,
    typer.Option("--wait", metavar="DURATION|forever", help="Queue for GPUs that are in use."),
]
KeepWarmOption = Annotated[
    str | None,
    typer.Option(
        "--keep-warm",
        metavar="DURATION",
        help="Leave torch imported on the hosts for this long, so that the next run starts sooner.",
    ),
]
ModuleOption = Annotated[
    bool, typer.Option("--module", "-m", help="Treat the script's name as a module's name.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, as in training.epochs=3. The value is read as YAML.",
    ),
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option(
        "--env",
        metavar="NAME[=VALUE]",
        help="Set an environment variable for the tasks. "
        "With no value, this shell's value is sent and is not stored.",
    ),
]
NoMemoryCheckOption = Annotated[
    bool,
    typer.Option("--no-memory-check", help="Start without checking that the model fits in memory."),
]
AcceptKeysOption = Annotated[
    bool,
    typer.Option(
        "--accept-new-host-keys",
        help="Trust hosts that are not in known_hosts, and add their keys.",
    ),
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Check the run and show the plan. Connect to no host.")
]
RequireFitOption = Annotated[
    bool, typer.Option("--require-fit", help="Start only if the run is known to fit in memory.")
]
BudgetOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Exit with 3 unless each worker fits in this much, like 24GiB."
    ),
]
RequireOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'METRIC>=NUMBER'", help="Exit with 5 unless the result meets this condition."
    ),
]
MaxRestartsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Restart up to N times after faults. "
        "The default is 3 for a run file, and 0 for a script.",
    ),
]
NoPythonOption = Annotated[
    bool, typer.Option("--no-python", help="Run the script as a program, without Python.")
]
OutputsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="Name a file or folder that the script writes. "
        "It is copied to another host as the script runs, and is fetched at the end.",
    ),
]
ModeOption = Annotated[
    str | None,
    typer.Option(
        "--mode",
        metavar="min|max",
        help="Say whether the lowest or the highest value is best. The default follows its name.",
    ),
]
JsonOption = Annotated[
    bool,
    typer.Option("--json", help="Print one JSON document on stdout, and other output on stderr."),
]
VerboseOption = Annotated[
    bool,
    typer.Option(
        "--verbose",
        "-v",
        callback=_enable_verbose,
        help="Print on stderr what dlctl does here and on the hosts.",
    ),
]
