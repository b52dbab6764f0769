"""Implements `dlctl.export_model` and `dlctl export`. The model is built in another process."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dlctl.backends.connector import Connector
from dlctl.errors import SpecError, did_you_mean
from dlctl.hf.packages import check_installed, packages_for
from dlctl.hosts.environment.requirements import TRAINING_VARIABLES, HostRequirements
from dlctl.hosts.local_call import LocalAgent
from dlctl.launch.detached.status import with_results
from dlctl.protocol.task_specs import ModelExportRequest, ModelExportResult, ModelKind
from dlctl.records.folder import RunFolder
from dlctl.serving.run_weights import RunWeights, without_base_model
from dlctl.spec.load.spec_file import PathLike
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.run.config import RunConfig


@dataclass(frozen=True)
class ExportResult:
    """What `export_model` has written."""

    path: Path
    kind: ModelKind
    weights: str
    """The run's file or checkpoint that the weights came from."""
    files: list[str]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}


def export_model(
    run: PathLike,
    folder: PathLike,
    *,
    weights: Literal["last", "best"] = "last",
    merge: bool = False,
) -> ExportResult:
    """Write a run's last or best weights into `folder`, which must be new or empty.

    A transformers or peft model is saved for `from_pretrained`, and with `merge` an adapter is
    merged into its base model. Any other model is saved as model.safetensors.
    """
    if weights not in ("last", "best"):
        hint = did_you_mean(weights, ["last", "best"]) or "use last or best"
        raise SpecError(f"--weights {weights}: not a choice", hint)
    source = with_results(RunFolder.find(run), Connector())
    destination = Path(os.path.abspath(folder))
    config = parse_stored_config(source.read_run_file())
    if not isinstance(config, RunConfig):
        hint = f"what it wrote is in {source.outputs}"
        raise SpecError(f"{source.path.name} is a script's run, which has no model to export", hint)
    check_installed(packages_for(config))
    run_weights = RunWeights(source, use_best=weights == "best")
    files = run_weights.checked(run_weights.find())
    # The folder gets its name only once it is whole.
    partial = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")
    request = ModelExportRequest(
        config=without_base_model(config, source).to_yaml(),
        files={path.name: str(path) for path in files.paths},
        source=files.source,
        folder=str(partial),
        merge=merge,
    )
    requirements = HostRequirements(TRAINING_VARIABLES | config.environment.resolve_variables())
    try:
        if os.path.lexists(destination) and (destination.is_file() or any(destination.iterdir())):
            hint = "name a new or empty folder"
            raise SpecError(f"{folder} is not empty, and export overwrites nothing", hint)
        partial.mkdir(parents=True)
        with contextlib.closing(LocalAgent(requirements)) as agent:
            entry = "dlctl.export.writer:write_model"
            result: ModelExportResult = agent.call(entry, request, source.code)
        names = sorted(os.listdir(partial))
        if destination.is_dir():  # It may be someone's working directory, so it is not replaced.
            for name in names:
                shutil.move(partial / name, destination / name)
        else:
            partial.rename(destination)
    except OSError as error:
        hint = "name a folder that you can write to"
        raise SpecError(f"cannot write to {folder}: {error.strerror}", hint) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return ExportResult(destination, result["kind"], files.source, names, result["warnings"])
