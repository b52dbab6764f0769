"""The `dlctl schema` command, which prints the JSON Schema of dlctl's files."""

from __future__ import annotations

from typing import Annotated

import typer

from dlctl.cli.render.console import print_json
from dlctl.errors import SpecError


def schema(kind: Annotated[str, typer.Argument(metavar="run|cluster", hidden=True)]) -> None:
    """Print a JSON Schema for your editor.

    Give `run` for the schema of a run file, or `cluster` for the schema of a cluster spec.
    """
    from dlctl.spec.cluster.config import ClusterConfig
    from dlctl.spec.run.config import RunConfig

    if kind not in ("run", "cluster"):
        raise SpecError(f"there is no schema {kind}", "use run or cluster")
    document = (RunConfig if kind == "run" else ClusterConfig).model_json_schema()
    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **document})
