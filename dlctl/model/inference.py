"""This module calls a model without a target. Serving runs it, and the memory report traces it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dlctl.model.factories import build_function, parameter_names
from dlctl.model.step_function import StepFunction
from dlctl.spec.run.config import RunConfig

_DECODER_INPUT = "decoder_input_ids"


def is_mask(name: str) -> bool:
    """Return whether a synthetic input of this name should be all ones, so as to mask nothing."""
    return "mask" in name and "padding" not in name


def inference_inputs(model: nn.Module, batch: Any) -> list[Any] | dict[str, Any]:
    """Drop the target from a training batch. A decoder gets an input of the target's length."""
    if isinstance(batch, Mapping):
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if "labels" in batch and _DECODER_INPUT in parameter_names(model.forward):
            inputs.setdefault(_DECODER_INPUT, batch["labels"].clamp(min=0))
        return inputs
    return list(batch[:-1] or batch) if isinstance(batch, tuple | list) else [batch]


class Predictor:
    """This calls the model, or the run file's `predict`, under autocast and without gradients."""

    def __init__(self, config: RunConfig, device: torch.device, default: Any = None) -> None:
        """`default` stands in for `predict` if the run file has none."""
        self._predict = build_function(config.predict, ("predict",)) if config.predict else default
        self._step = StepFunction(config.model_copy(update={"step": None, "loss": None}), device)

    def __call__(self, model: nn.Module, inputs: list[Any] | dict[str, Any]) -> Any:
        with torch.no_grad(), self._step.autocast():
            if self._predict:
                return self._predict(
                    model, *(inputs.values() if isinstance(inputs, dict) else inputs)
                )
            return model(**inputs) if isinstance(inputs, dict) else model(*inputs)
