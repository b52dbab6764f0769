"""Builds a run's model with its trained weights, and saves it in the form that suits the model."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dlctl.errors import DlctlError
from dlctl.protocol.task_specs import ModelExportRequest, ModelExportResult, ModelKind
from dlctl.records.folder import MODEL
from dlctl.spec.run.config import RunConfig
from dlctl.training.checkpoints.loading import load_trained
from dlctl.training.checkpoints.weights import weights_writer


def write_model(request: ModelExportRequest) -> ModelExportResult:
    """Write the export into the request's folder. This is a remote call."""
    config, folder = RunConfig.from_yaml(request["config"]), Path(request["folder"])
    model = load_trained(config, request["files"], request["source"])
    try:
        return _save(model, config, folder, request["merge"])
    except (OSError, SafetensorError) as error:
        raise DlctlError(f"cannot write the model: {error}", "check the space there") from None


def _save(model: Any, config: RunConfig, folder: Path, merge: bool) -> ModelExportResult:
    no_adapter = ["--merge changed nothing, as the model has no adapter"] * merge
    if not (hasattr(model, "save_pretrained") and "transformers" in sys.modules):
        with weights_writer(model, None) as write, (folder / MODEL).open("wb") as file:
            write(file)
        return {"kind": "state_dict", "warnings": no_adapter}
    from dlctl.hf.saving import has_adapter, save_factory_model, save_fine_tuned

    kind: ModelKind = "peft" if has_adapter(model) and not merge else "transformers"
    warnings = [] if has_adapter(model) else no_adapter
    if not (settings := config.pretrained):
        if not save_factory_model(model, folder, merge=merge):
            warnings.append("the model's tokenizer was not found; save yours into the folder")
        return {"kind": kind, "warnings": warnings}
    save_fine_tuned(model, settings, folder, merge=merge)
    if kind == "peft" and settings.labels:
        labels = dict(enumerate(settings.labels))
        warnings.append(f"an adapter holds no label names: load it with id2label={labels}")
    return {"kind": kind, "warnings": warnings}
