"""Writes the trained model as safetensors."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from dlctl.errors import TrainingError
from dlctl.model.safetensors_files import write_tensors


def unsavable_keys(model: nn.Module) -> list[str]:
    return [key for key, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]


def model_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Under every key of the state_dict, tied ones too, so that a strict load succeeds."""
    values = model.state_dict().items()
    return {key: value.to_dense() for key, value in values if isinstance(value, torch.Tensor)}


def save_weights(model: nn.Module, path: Path) -> None:
    for name, parameter in model.named_parameters():
        # No later loss can show what the last update did.
        if parameter.requires_grad and parameter.isnan().any():
            hint = "lower the learning rate, or set training.clip_norm"
            raise TrainingError(f"the last update left NaN in {name}", hint)
    partial = path.parent.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write_tensors(file, model_weights(model), {"format": "pt"})
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
    except OSError as error:
        hint = "free some space there, and resume the run"
        raise TrainingError(f"cannot write the model: {error.strerror}", hint) from None
