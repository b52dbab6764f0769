"""What the parts of a checkpoint hold. The keys are frozen, because they are stored on disk.

A checkpoint has one train state, one or more shards, and a rank state for some or all workers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

from dlctl.model.frozen_weights import Checksums


def shard_name(index: int) -> str:
    return f"shard-{index}"


class OptimizerState(TypedDict):
    """An optimizer's state, keyed by parameter name so that any task can load any part of it."""

    kind: str
    """The name of the optimizer's class."""
    state: dict[str, dict[str, Any]]
    others: dict[str, Any]
    """The entries of its state_dict besides `state` and `param_groups`."""


class SchedulerState(TypedDict):
    """The position of the learning-rate schedule."""

    step: int
    advances: int
    """How often the scheduler has been stepped."""
    total: int | None
    """How many of those steps the scheduler was built for."""
    state: dict[str, Any] | None
    """The scheduler's state_dict, if it has one that can be saved."""


class _OptionalTrainFields(TypedDict, total=False):
    unconfirmed: dict[str, int]
    """Under the parameter server, each worker's last step, for which hooks may not have run."""
    rebuilt: Checksums
    """The frozen weights that shards may leave out. A task reads this before it builds a model."""


class TrainState(_OptionalTrainFields):
    """The part with the run's position and schedule, which is the same on all workers."""

    progress: dict[str, Any]
    stop_wanted: bool
    length: list[Any]
    """A description of the settings that decide the run's length, and the planned steps."""
    schedule: SchedulerState
    groups: list[dict[str, Any]]
    """The optimizer's parameter groups, with the names of their parameters."""
    settings: str
    """The optimizer and scheduler settings, to tell whether a resumed run has changed them."""
    thawed_or_frozen: list[str]
    """The parameters whose `requires_grad` has changed since the model was built."""


class _OptionalShardFields(TypedDict, total=False):
    rebuilt: Checksums
    """The frozen weights that `model` leaves out, because building the model gives them."""
    extra_states_on_device: list[bool] | None
    strategy: dict[str, Any]
    """The strategy's state, in a worker's shard."""
    hooks: dict[str, Any]
    """Under sharding, the state of hooks that keep sharded tensors, such as a moving average."""
    hooks_on_device: list[bool] | None
    adapted: list[dict[str, Any]]
    """In a ps task's shard, the values that the optimizer itself has changed in each group."""


class ModelShard(_OptionalShardFields):
    """The part with weights and optimizer state: all of a worker's, or a ps task's share.

    Under sharding, it has one worker's rows of each sharded tensor, and everything else whole.
    """

    model: Mapping[str, Tensor]
    extra_states: dict[str, Any]
    """What `get_extra_state` returned, by layer name."""
    optimizer: OptimizerState | None
    """None if each worker's optimizer differs, and so is in its rank state."""


class _OptionalRankFields(TypedDict, total=False):
    hooks_on_device: list[bool] | None
    hooked_step: int
    """Under the parameter server, the last step for which the worker has run `post_update`."""
    optimizer: OptimizerState
    strategy: dict[str, Any]
    """Under streaming averaging, the worker's own weights."""


class RankState(_OptionalRankFields):
    """The part with the state that differs between workers."""

    hooks: dict[str, Any]
    scaler: dict[str, Any]
    means: dict[str, list[float]]
    """This epoch's sums of the metrics that the step function returns."""
