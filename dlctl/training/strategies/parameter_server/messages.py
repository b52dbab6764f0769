"""The messages between workers and ps tasks. They last for one generation and are never stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from torch import Tensor

from dlctl.data.sampler import Span
from dlctl.distributed.p2p import P2PChannel
from dlctl.spec.cluster.address import TaskName
from dlctl.training.checkpoints.parts import TrainState

OpenChannel = Callable[[TaskName, TaskName, str], P2PChannel]
"""Opens a channel between two tasks, given a name for its purpose."""
WORKER_CHANNEL = "parameters"
INSTRUCTION_CHANNEL = "instructions"

RequestKind = Literal["join", "begin", "push", "pull", "replace", "train_state", "barrier", "leave"]
"""What a worker asks of the ps tasks. Every reply brings the newest weights.

- `join`: take part in training. The first worker supplies the initial weights.
- `begin`: wait for permission to take a first step.
- `push`: apply these gradients.
- `pull`: only send the weights.
- `replace`: overwrite the weights.
- `train_state`: keep this train state for checkpoints, and perhaps save one now.
- `barrier`: wait until all workers have reached the sync point.
- `leave`: continue without this worker.
"""

Hyperparameters = dict[str, Any]
"""Values from one of the optimizer's parameter groups, such as `lr`, by their keys there."""


class Request(NamedTuple):
    """The part of a worker's message that the sequencer reads. A worker has at most one open."""

    worker: int
    kind: RequestKind
    step: int = 0
    """The step of the weights that a pushed gradient was computed on."""
    until: float = math.inf
    """In `begin`, the step of the next sync point."""
    empty: bool = False
    """In `push`, there are no examples. In `barrier`, the worker's data has run out."""
    wants_sync_point: bool = False
    """The worker asks all workers to go to the barrier."""


class Instruction(NamedTuple):
    """One action that the sequencer tells every ps task to take, on these workers' requests."""

    action: Literal["apply", "replace", "train_state", "save", "reply"]
    workers: list[int]
    may_step: bool = False
    """In a reply, the worker may take another step."""
    applied: bool = False
    """In a reply, the worker's gradient was part of an update."""
    epoch_is_complete: bool = False
    """In a reply to `barrier`, the data of all workers has run out."""


class WorkerMessage(TypedDict, total=False):
    """What a worker sends to one ps task. It holds only the tensors of that task's shard."""

    request: Sequence[Any]
    """The fields of a `Request`, after `worker`. Every message has them."""
    received_at: float
    """When the message arrived. The ps task adds this itself."""

    # In `join` and `replace`:
    tensors: Mapping[str, Tensor]
    names: list[str]
    """In `join` only, the names of all of the model's tensors."""

    # In `push`:
    gradients: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    """The buffers that the step has changed."""
    stats: tuple[float, float, float, bool]
    """The first four fields of `StepStats`."""
    param_groups: list[Hyperparameters]
    has_gradients: bool
    """Whether the worker has a gradient for any shard."""
    position: int
    spans: list[Span]

    # In `train_state`:
    train_state: TrainState
    save: bool


class Reply(TypedDict):
    """What a ps task sends back to a worker."""

    tensors: Mapping[str, Tensor]
    """The shard's tensors that have changed since the last reply to this worker."""
    instruction: Sequence[Any]
    """The fields of the `Instruction` that caused this reply."""
    progress: tuple[int, int, float, float, int, bool]
    """The run's step, examples, weight, weighted loss, position and `updated`."""
    consumed: list[Span] | None
    """The examples used so far in this epoch. Only a reply to `barrier` has them."""
    loss: float | None
    """The loss of the last update."""
    held_seconds: float
    """How long the request was at the ps task."""
