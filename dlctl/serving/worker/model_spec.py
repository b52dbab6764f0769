"""Describes how a replica builds and calls its model, from a run file or from Python functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlctl.model.engine import build_model
from dlctl.model.factories import enter_project
from dlctl.model.inference import Predictor
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.example import Example

PredictFn = Callable[[nn.Module, list[torch.Tensor], dict[str, torch.Tensor]], Any]
"""Calls a model with the positional and the named inputs of a batch."""


@dataclass(frozen=True)
class ModelSpec:
    """The functions that build a model and call it."""

    build: Callable[[], nn.Module]
    make_predict: Callable[[torch.device], PredictFn]
    example: Example | None = None
    """The shapes to warm up with. Only `dlctl serve` has them."""


def model_spec_from_config(config: RunConfig, project: Path) -> ModelSpec:
    """Enter the run's project, and describe the model that its run file names."""
    enter_project(project)

    def make_predict(device: torch.device) -> PredictFn:
        predictor = Predictor(config, device)
        return lambda model, args, kwargs: predictor(model, kwargs or args)

    return ModelSpec(lambda: build_model(config), make_predict, config.example)


def model_spec_from_functions(
    build: Callable[[], nn.Module], predict: Callable[..., Any] | None
) -> ModelSpec:
    """Describe the model of a ParallelInference."""

    def call(model: nn.Module, args: list[torch.Tensor], kwargs: dict[str, torch.Tensor]) -> Any:
        return predict(model, *args, **kwargs) if predict else model(*args, **kwargs)

    return ModelSpec(build, lambda device: call)
