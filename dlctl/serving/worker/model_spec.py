"""How a replica makes and calls its model: by a run's settings, or a Python caller's functions."""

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

Call = Callable[[nn.Module, list[torch.Tensor], dict[str, torch.Tensor]], Any]


@dataclass(frozen=True)
class ModelSpec:
    build: Callable[[], nn.Module]
    make_call: Callable[[torch.device], Call]
    example: Example | None = None


def model_spec_from_config(config: RunConfig, project: Path) -> ModelSpec:
    enter_project(project)

    def make_call(device: torch.device) -> Call:
        predictor = Predictor(config, device)
        return lambda model, placed, named: predictor(model, named or placed)

    return ModelSpec(lambda: build_model(config), make_call, config.example)


def model_spec_from_functions(
    build: Callable[[], nn.Module], predict: Callable[..., Any] | None
) -> ModelSpec:
    def call(model: nn.Module, placed: list[torch.Tensor], named: dict[str, torch.Tensor]) -> Any:
        return predict(model, *placed, **named) if predict else model(*placed, **named)

    return ModelSpec(build, lambda device: call)
