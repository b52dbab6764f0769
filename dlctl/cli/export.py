"""The `dlctl export` command, which writes a run's weights for other tools to load."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.render.console import make_console, plain, print_json, print_warning

_LOADERS = {
    "peft": "load the adapter with peft's from_pretrained, or add --merge for a whole model",
    "transformers": "load it with transformers' from_pretrained",
    "state_dict": "load it with safetensors.torch.load_file and the model's load_state_dict",
}


def export(
    run: RunArgument,
    folder: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)],
    weights: Annotated[
        Literal["last", "best"],
        typer.Option(metavar="last|best", help="Export these weights.", case_sensitive=False),
    ] = "last",
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge a LoRA adapter into its base model.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Write a run's model into a folder of its own.

    RUN is a run folder, its name, or `latest`. DIR must be new or empty. A transformers or peft
    model is saved for from_pretrained, and any other as model.safetensors. This executes the run's
    code.
    """
    from dlctl.export.api import export_model
    from dlctl.records.paths import display_path

    result = export_model(run, folder, weights=weights, merge=merge)
    for warning in result.warnings:
        print_warning(warning)
    lines = f"wrote {display_path(result.path)} from {result.weights}\n{_LOADERS[result.kind]}"
    make_console(stderr=json).print(plain(lines), soft_wrap=True)
    if json:
        print_json(result.to_json())
