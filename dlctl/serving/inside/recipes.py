"""How a replica makes and calls its model: by a run's settings, or a Python caller's functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlctl.model.factories import enter_project
from dlctl.model.inference import Predictor
from dlctl.model.learner import build_model
from dlctl.spec.example import Example
from dlctl.spec.run import RunConfig

Call = Callable[[nn.Module, list[torch.Tensor], dict[str, torch.Tensor]], Any]


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], nn.Module]
    make_call: Callable[[torch.device], Call]
    example: Example | None = None


def recipe_in_project(config: RunConfig, project: Path) -> Recipe:
    enter_project(project)

    def make_call(device: torch.device) -> Call:
        predictor = Predictor(config, device)
        return lambda model, placed, named: predictor(model, named or placed)

    return Recipe(lambda: build_model(config), make_call, config.example)


def recipe_of_caller(build: Callable[[], nn.Module], predict: Callable[..., Any] | None) -> Recipe:
    def call(model: nn.Module, placed: list[torch.Tensor], named: dict[str, torch.Tensor]) -> Any:
        return predict(model, *placed, **named) if predict else model(*placed, **named)

    return Recipe(build, lambda device: call)
