"""Describes how a replica builds and calls its model, from a run file or from Python functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlctl.model.factories import enter_project
from dlctl.model.inference import Predictor
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.example import TEXT, Example, TensorSpec
from dlctl.training.checkpoints.loading import load_trained, load_weights

PredictFn = Callable[[nn.Module, list[torch.Tensor], dict[str, torch.Tensor]], Any]
"""Calls a model with the positional and the named inputs of a batch."""


@dataclass(frozen=True)
class ModelSpec:
    """The functions that build a model and call it."""

    load: Callable[[Mapping[str, str], str], nn.Module]
    """Builds the model with the weights in these files. The text names them in messages."""
    make_predict: Callable[[torch.device], PredictFn]
    example: Example | None = None
    """The shapes to warm up with. Only `dlctl serve` has them."""


def model_spec_from_config(config: RunConfig, project: Path) -> ModelSpec:
    """Enter the run's project, and describe the model that its run file names."""
    enter_project(project)

    def make_predict(device: torch.device) -> PredictFn:
        predictor = Predictor(config, device)
        return lambda model, args, kwargs: predictor(model, kwargs or args)

    def make_classify(device: torch.device) -> PredictFn:
        from dlctl.hf.predict import TextClassifier

        predictor = Predictor(config, device, TextClassifier(config, device))
        return lambda model, args, kwargs: predictor(model, kwargs)

    load = functools.partial(load_trained, config)
    if config.pretrained and not config.predict:
        return ModelSpec(load, make_classify, {"text": TensorSpec(shape=[], dtype=TEXT)})
    return ModelSpec(load, make_predict, config.example)


def model_spec_from_functions(
    build: Callable[[], nn.Module], predict: Callable[..., Any] | None
) -> ModelSpec:
    """Describe the model of a ParallelInference."""

    def call(model: nn.Module, args: list[torch.Tensor], kwargs: dict[str, torch.Tensor]) -> Any:
        return predict(model, *args, **kwargs) if predict else model(*args, **kwargs)

    def load(files: Mapping[str, str], source: str) -> nn.Module:
        load_weights(model := build(), files, source)
        return model

    return ModelSpec(load, lambda device: call)
