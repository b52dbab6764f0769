"""Writes the trained model's weights as a safetensors file."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from dlctl.errors import TrainingError
from dlctl.model.safetensors_files import write_tensors


def unsavable_keys(model: nn.Module) -> list[str]:
    """Return the state_dict keys whose values are not tensors, which safetensors cannot hold."""
    return [key for key, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]


def model_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensor under every state_dict key, tied ones too, so a strict load succeeds."""
    values = model.state_dict().items()
    return {key: value.to_dense() for key, value in values if isinstance(value, torch.Tensor)}


def save_weights(model: nn.Module, path: Path) -> None:
    for name, parameter in model.named_parameters():
        # No loss is computed after the last update, so only this check can find its NaN.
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
