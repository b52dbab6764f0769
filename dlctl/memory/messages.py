"""What the launcher asks of the tracing process, and what comes back. No torch."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

from dlctl.memory.accounting import TaskBudget, WorkerFootprint
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.example import Example

MEMORY_TYPES = (
    "parameters",
    "parameter_gradients",
    "updater_state",
    "activations",
    "activation_gradients",
    "cached_fixed",
    "cached_variable",
    "working_fixed",
    "working_variable",
)
ROOT_LAYER = "(model)"

StepMode = Literal["training", "inference"]


class _Message(BaseModel):
    model_config = ConfigDict(defer_build=True)


class EstimateRequest(_Message):
    config: str
    """The run file, as YAML."""
    mode: StepMode = "training"
    device: str
    threads: int | None
    seats: list[TaskBudget]
    find_max_batch: bool = False
    """Look for the largest batch even if this one fits."""
    verify: bool = False


class LayerMemory(_Message):
    """One module. `parameters` and `by_type` leave out its children's, so they add up."""

    name: str
    type: str
    parameters: int
    cache_mode: str
    cache_note: str | None
    """Why the mode is not the one that was asked for, or the segment that it is part of."""
    by_type: dict[str, int]
    kept_bytes: int
    """What it leaves on the device for the backward pass."""
    output_bytes: int


class TimelinePoint(_Message):
    """The fullest instant of one slice of the step."""

    phase: str
    layer: str
    by_type: dict[str, int]


class CachePlan(_Message):
    """The outcome of `cache.default: auto`."""

    cache: CacheSettings
    summary: str
    added_flops: int
    step_flops: int


class Estimate(_Message):
    mode: StepMode
    batch_size: int
    method: Literal["trace", "real steps"]
    torch_version: str
    parameters: int
    trainable_parameters: int
    needs: WorkerFootprint
    by_type: dict[str, int]
    per_example_bytes: int
    layers: list[LayerMemory]
    timeline: list[TimelinePoint]
    example: Example | None
    assumptions: list[str]
    warnings: list[str]
    lacks_eval_data: bool = False
    """data.eval could not be built where this was traced, so data.train stood in."""
    plan: CachePlan | None = None
    max_batch_size: int | None = None
    remedies: list[str] = []
    measured_peak_bytes: int | None = None
