"""The interface through which the trainer and the checkpointer use a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import all_gather_json, broadcast_tensors
from dlctl.errors import TrainingError
from dlctl.model.rows import is_sharded, local_part
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors
from dlctl.training.checkpoints.parts import TrainState
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.worker_state import WorkerState


class StepOutcome(NamedTuple):
    """What a strategy's forward and backward passes have produced."""

    local: StepStats
    """The sums over this worker's batches."""
    total: StepStats | None
    """The sums over all batches whose gradient is in the parameters, for the trainer to apply.

    It is None if ps tasks have taken the gradient and made the update.
    """
    is_applied: bool = True
    """False if the ps tasks dropped this worker's gradient because it came too late."""


class Strategy(ABC):
    """A way for workers to combine what they learn. Each worker has one instance.

    The methods below are in the order in which they are called. A strategy never calls the
    trainer. What can be known about it without torch, such as the memory that it adds, is in its
    `StrategyTraits` in dlctl/spec/run/strategy.py.
    """

    worker: WorkerState
    """The worker's state, from `setup` on."""

    def __init__(self, runtime: TaskRuntime) -> None:
        self.runtime, self.settings = runtime, runtime.config.strategy
        self.syncs_in_rounds = self.settings.traits.syncs_in_rounds
        self.uses_ps_tasks = self.settings.traits.uses_ps_tasks
        self._until = 0.0
        self._is_out_of_data = False
        self._sync_point_requested = False

    # Set-up

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Put the new model on this worker's device, and return the model to train.

        The optimizer is built afterwards, so a strategy may replace parameters here. This is not
        called under sharding, which places the model itself.
        """
        return model.to(self.runtime.device)

    def setup(self, worker: WorkerState) -> None:
        """Get ready to train, once any checkpoint has been restored. This is a collective."""
        self.worker = worker

    # From one sync point to the next

    def begin_steps(self, until: float) -> None:
        """Get ready to train up to step `until`."""
        self._until, self._is_out_of_data, self._sync_point_requested = until, False, False

    def should_step(self) -> bool:
        """Return whether to take another step before the next sync point."""
        if self._is_out_of_data or self._sync_point_requested:
            return False
        return not self.worker.epoch_is_complete and self.worker.progress.step < self._until

    def next_batches(self) -> StepBatches | None:
        """Load this worker's batches for the step, or return None if it has no more."""
        return self.worker.next_batches()

    @abstractmethod
    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        """Compute the step's gradients, and exchange them if the strategy does so at each step.

        If the epoch's data has run out, set `_is_out_of_data` and return None.
        """

    def before_update(self) -> None:
        """Act just before the local optimizer changes the parameters."""

    @abstractmethod
    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        """Record the step in the worker's progress, and return the step's number."""

    def after_step(self) -> None:
        """Act after each `train_step`, including one that found no data.

        This runs outside the update lock, so it may wait for other workers.
        """

    def end_steps(self) -> bool:
        """Return whether the epoch is complete. All workers now have the same progress."""
        return self._is_out_of_data or self.worker.epoch_is_complete

    @property
    def has_one_model(self) -> bool:
        """Whether the workers' models are the same at this sync point. Only then may a run end."""
        return True

    def finish(self) -> None:
        """Act once after the last step of the run. This is a collective."""

    # Checkpoints

    def on_commit(self) -> None:
        """Act when the present state becomes the one that an emergency save would write."""

    def committed_tensors(self) -> Mapping[str, Tensor]:
        """Return the committed values of the model's tensors that change between commits."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the strategy's own state for a checkpoint. It must be the same on all workers."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. In a new run, `state` is empty."""

    def rank_state_dict(self) -> dict[str, Any]:
        """Return the strategy's state that differs between workers, for a checkpoint."""
        return {}

    def load_rank_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `rank_state_dict` returned here, or on another worker if that is lost."""

    def at_sync_point(self, train_state: Callable[[], TrainState], save: bool) -> None:
        """Inform any other tasks that write parts of checkpoints. This is a collective."""


def sync_initial_weights(worker: WorkerState, tensors: ModelTensors) -> None:
    """Check that all workers built the same model. In a new run, give them rank 0's weights.

    This is a collective.
    """
    local, peers = tensors.all(), worker.runtime.peers
    first, *others = all_gather_json([f"{n} {list(t.shape)} {t.dtype}" for n, t in local.items()])
    for peer, other in zip(peers[1:], others, strict=True):
        if mismatches := sorted(set(first) ^ set(other)):
            raise TrainingError(
                f"the model of {peer} differs from that of {peers[0]}: {mismatches[0]}",
                "build the same model on every host, with the same versions of its libraries",
            )
    if worker.checkpoints.resume_point:
        return
    alike = worker.frozen.names
    local = {name: tensor for name, tensor in local.items() if name not in alike}
    if worker.sharded:
        whole = [each for each in local.values() if not is_sharded(each)]
        shards = [local_part(each) for each in local.values() if is_sharded(each)]
        worker.sharded.groups.broadcast_from_first_worker(whole, shards)
    else:
        broadcast_tensors(0, local.values())
