"""These are the messages between the launcher and the tracing process.

Each message is one line of JSON. The launcher sends a `CheckRequest`, an `EstimateRequest`, or one
and then the other, and gets one reply to each. For a script, it sends one `ScriptRequest`.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, GetPydanticSchema

from dlctl.memory.accounting import TaskBudget
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.input_tracking import TraceInputs
from dlctl.protocol.task_events import ErrorRecord
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.example import Example
from dlctl.spec.run.script import ScriptSettings
from dlctl.spec.run.sharding import Scope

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


class CheckRequest(_Message):
    """A request to check the arguments of the run's factories."""

    type: Literal["check"] = "check"
    config: str
    """The run file, as YAML."""
    will_trace: bool
    """Whether an `EstimateRequest` may follow. If not, none of the project's files are run."""


class EstimateRequest(_Message):
    """A request to trace a run and estimate its memory."""

    type: Literal["estimate"] = "estimate"
    config: str
    """The run file, as YAML."""
    mode: StepMode = "training"
    device: str
    threads: int | None
    budgets: list[TaskBudget]
    find_max_batch: bool = False
    """Whether to search for the largest batch size even if the run's batch size fits."""
    find_remedies: bool = True
    """Whether to search for settings with which a run that is too large would fit."""
    verify: bool = False
    """Whether to run real steps too, and measure their peak."""

    @property
    def worker_hosts(self) -> list[str]:
        return [each.host for each in self.budgets if each.task_role.role == "worker"]


class ScriptRequest(_Message):
    """A request to trace the first steps of a script, as its rank 0."""

    type: Literal["script"] = "script"
    script: ScriptSettings
    folder: str
    """A copy of the project to run in. All of its parent folder is temporary."""
    device: str
    workers: int
    workers_on_host: int


class LayerMemory(_Message):
    """The memory of one module of the model.

    `parameters` and `by_type` exclude the module's children, so the rows add up to the total.
    """

    name: str
    type: str
    parameters: int
    cache_mode: str
    cache_note: str | None
    """Why the mode differs from the requested one, or which segment the module belongs to."""
    by_type: dict[str, int]
    kept_bytes: int
    """The activations that the module leaves on the device for the backward pass."""
    output_bytes: int


class TimelinePoint(_Message):
    """The memory at the peak of one time slice of the step."""

    phase: str
    layer: str
    by_type: dict[str, int]


class CachePlan(_Message):
    """The cache settings that `cache.default: auto` chose, with the work that they add."""

    cache: CacheSettings
    summary: str
    added_flops: int
    step_flops: int


class ShardingPlan(_Message):
    """How the model is sharded, for a run whose `sharding.over` is not `none`."""

    over: Scope
    is_auto: bool
    """Whether `over` was chosen as the least sharding that fits."""
    shards: int
    """The number of workers that share each copy of the model."""
    layers: list[str]
    """The layers that are gathered one at a time."""
    offload: bool
    min_workers: int
    """The fewest workers with which the run would still fit, if hosts are lost."""
    summary: str


class Estimate(_Message):
    """Everything that the tracing process found out about a run's memory."""

    mode: StepMode
    batch_size: int
    method: Literal["trace", "real steps"]
    torch_version: str
    parameters: int
    trainable_parameters: int
    footprint: WorkerFootprint
    by_type: dict[str, int]
    per_example_bytes: int | None
    """It is None for a script, whose batch size cannot be varied."""
    layers: list[LayerMemory]
    timeline: list[TimelinePoint]
    example: Example | None
    assumptions: list[str]
    warnings: list[str]
    lacks_eval_data: bool = False
    """Whether data.train was used because data.eval could not be built on the tracing machine."""
    plan: CachePlan | None = None
    sharding: ShardingPlan | None = None
    max_batch_size: int | None = None
    remedies: list[str] = []
    measured_peak_bytes: int | None = None


class CheckReply(_Message):
    """The reply to a `CheckRequest` that found no wrong argument."""

    type: Literal["checked"] = "checked"


class EstimateReply(_Message):
    """The reply to an `EstimateRequest`."""

    type: Literal["estimated"] = "estimated"
    estimate: Estimate
    inputs: TraceInputs


class ErrorReply(_Message):
    """The reply to a request that failed. The tracing process exits after it."""

    type: Literal["error"] = "error"
    # Before Python 3.12, pydantic cannot validate the standard library's TypedDict.
    error: Annotated[ErrorRecord, GetPydanticSchema(lambda _, handler: handler(Any))]


Request = CheckRequest | EstimateRequest | ScriptRequest
Reply = CheckReply | EstimateReply | ErrorReply


def encode(message: Request | Reply) -> str:
    # Unlike pydantic's encoder, json accepts a file name that is not valid UTF-8.
    return json.dumps(message.model_dump()) + "\n"


def decode_request(line: str) -> Request:
    fields = json.loads(line)
    return _REQUESTS[fields["type"]].model_validate(fields)


def decode_reply(line: bytes) -> Reply:
    fields = json.loads(line)
    return _REPLIES[fields["type"]].model_validate(fields)


# These tables replace a tagged union, whose schema would be built for every type at once.
_REQUESTS: dict[str, type[Request]] = {
    "check": CheckRequest,
    "estimate": EstimateRequest,
    "script": ScriptRequest,
}
_REPLIES: dict[str, type[Reply]] = {
    "checked": CheckReply,
    "estimated": EstimateReply,
    "error": ErrorReply,
}
