"""Arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

RunFileArgument = Annotated[
    Path, typer.Argument(metavar="RUN_FILE", help="The run file: YAML, JSON or TOML.")
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or its name under runs/.")
]
ClusterOption = Annotated[
    Path | None,
    typer.Option("--cluster", metavar="FILE", help="A cluster spec, in place of the run file's."),
]
HostsOption = Annotated[
    str | None,
    typer.Option("--hosts", metavar="H1,H2", help="A cluster with one worker on each host."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting; the value is YAML."),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON document on stdout, and all else on stderr.")
]
AcceptKeysOption = Annotated[
    bool,
    typer.Option(
        "--accept-new-host-keys", help="Trust hosts that are not in known_hosts, and add them."
    ),
]
SpecArgument = Annotated[
    Path | None, typer.Argument(metavar="SPEC", help="A cluster spec, or a run file.")
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option(
        "--env",
        metavar="NAME[=VALUE]",
        help="A variable for the tasks. With no value, this shell's is sent and not stored.",
    ),
]
