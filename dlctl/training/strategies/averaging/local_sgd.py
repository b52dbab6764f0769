"""The parameter-averaging strategy: local SGD, or DiLoCo if there is an outer optimizer."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import any_rank
from dlctl.model.tensors import ModelTensors
from dlctl.training.sharding.engine import ShardedEngine
from dlctl.training.strategies.averaging.optimizer_state import (
    average_optimizer_state,
    share_state_of_whole_tensors,
)
from dlctl.training.strategies.averaging.outer_optimizer import GlobalParams
from dlctl.training.strategies.averaging.reduce import HierarchicalReducer
from dlctl.training.strategies.averaging.rounds import RoundSummary
from dlctl.training.strategies.base import StepOutcome, Strategy, sync_initial_weights
from dlctl.training.worker_state import WorkerState


class AveragingStrategy(Strategy):
    """Local SGD: each worker takes a round of steps alone, and then all average their models.

    State is committed only at the end of a round, so losing a worker loses the current round.
    Under sharding, a host's workers take each step together, and the hosts' models are averaged.
    """

    def setup(self, worker: WorkerState) -> None:
        super().setup(worker)
        runtime, settings = self.runtime, self.settings
        tensors = ModelTensors(worker.engine.model)
        sync_initial_weights(worker, tensors)
        hosts = [peer.host for peer in runtime.peers]
        groups = worker.sharded.groups if worker.sharded else None
        self._replicas = groups.replicas if groups else [[rank] for rank in range(len(hosts))]
        self._reducer = HierarchicalReducer(
            hosts, settings.aggregation_depth, runtime.device, groups.holders if groups else None
        )
        self._global = GlobalParams(tensors, settings, self._reducer)
        self._stop_requested = False
        if groups and worker.checkpoints.resume_point:
            share_state_of_whole_tensors(worker.engine.optimizer, groups)
        self._state_after_reset = {
            parameter: copy.deepcopy(state)
            for parameter, state in worker.engine.optimizer.state.items()
            if settings.optimizer_state == "reset"
        }

    def begin_steps(self, until: float) -> None:
        super().begin_steps(until)
        self._round = RoundSummary(position=self.worker.progress.position)

    def should_step(self) -> bool:
        return self._round.steps > 0 or super().should_step()

    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        engine = self.worker.engine
        if isinstance(engine, ShardedEngine):
            microbatches = batches.with_padding if batches else self.worker.loader.padding_step()
            local, total, any_has_data = engine.step_together(microbatches, batches is not None)
            if any_has_data:
                return StepOutcome(local, total)
        elif batches is not None:
            stats = engine.forward_backward(batches.with_padding)
            return StepOutcome(stats, stats)
        self._round.has_more_data = False  # Others may have more, which the round's end will show.
        return None

    def before_update(self) -> None:
        self._global.track_trainable()

    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        self._round.steps += 1
        if batches:
            self._round.position = batches.end
        else:  # This worker's data has ended, but that of another worker of its replica has not.
            self._round.position += self.worker.loader.layout.step_size
        self._round.stats.add(outcome.local)
        return self.worker.progress.step + self._round.steps

    def after_step(self) -> None:
        local, progress = self._round, self.worker.progress
        round_length = min(self.settings.averaging_frequency, self._until - progress.step)
        if local.steps >= round_length or not local.has_more_data:
            self._end_round(local)
            self._round = RoundSummary(position=progress.position)

    def on_commit(self) -> None:
        self._global.copy_from_model()

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._global.values

    def state_dict(self) -> dict[str, Any]:
        return {"momentum": self._global.momentum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._global.load_momentum(state.get("momentum", {}))

    def _end_round(self, local: RoundSummary) -> None:
        """Average the workers' models, and commit the round. This is a collective."""
        worker, runtime, timeline = self.worker, self.runtime, self.worker.timeline
        self._global.check_model_is_finite()
        local.updated, local.changed = worker.progress.updated, self._global.changed()
        local.wants_sync_point, local.reshaped = self._wants_sync_point(), self._global.reshaped()

        timeline.enter("waiting")
        rows = local.gather()
        total = local.combine(rows)
        self._is_out_of_data = not total.has_more_data
        self._sync_point_requested = total.wants_sync_point
        if not total.steps:
            return

        timeline.enter("communication")
        shares = self._shares([local.combine(rows[ranks]).stats.weight for ranks in self._replicas])
        deltas = {}
        if not self._trains_alone:
            deltas = self._global.average_deltas(
                total.changed, total.reshaped, shares, runtime.rank
            )
        if self.settings.optimizer_state == "average" and len(self._replicas) > 1:
            average_optimizer_state(worker.engine.optimizer, shares, runtime.rank, self._reducer)
        runtime.streams.synchronize()  # No work that may still be stuck gets committed.

        timeline.enter("compute")
        with self._committing_round(total):
            self._global.outer_step(deltas)
            del deltas
            if self.settings.optimizer_state == "reset":
                self._reset_optimizer_state()

    @property
    def _trains_alone(self) -> bool:
        """Whether to skip the averaging, so that a lone replica is exactly plain PyTorch."""
        return len(self._replicas) == 1 and not self.settings.outer

    def _wants_sync_point(self) -> bool:
        worker = self.worker
        step = worker.progress.step + self._round.steps
        return worker.hook_context.stop_wanted or worker.wants_sync_point(step)

    def _shares(self, replica_weights: Sequence[float]) -> list[float]:
        """Return each rank's share of a mean, given how much each replica has trained on."""
        total, shares = sum(replica_weights) or 1, [0.0] * self.runtime.world_size
        for ranks, weight in zip(self._replicas, replica_weights, strict=True):
            for rank in ranks:
                shares[rank] = weight / total
        return shares

    @contextlib.contextmanager
    def _committing_round(self, total: RoundSummary, *, run_hooks: bool = True) -> Iterator[None]:
        """Hold this while changing the weights. It then counts the steps, and runs `on_round`."""
        worker, timeline = self.worker, self.worker.timeline
        with worker.saver.updating():
            yield
            self._count_steps(total)
            if total.steps:
                worker.hook_context.loss = total.stats.loss
            worker.advance_to(worker.progress.step)
            if has_hooks := run_hooks and worker.hooks.has("on_round"):
                worker.saver.require_confirmation()
                timeline.begin_phase("round")
                worker.hooks.call("on_round")
                timeline.begin_phase("step")
        if has_hooks:
            self._stop_requested |= any_rank(worker.hook_context.stop_wanted)[0]
            self._sync_point_requested |= self._stop_requested
            worker.saver.confirm()  # That collective shows that all workers finished their hooks.

    def _count_steps(self, total: RoundSummary) -> None:
        progress = self.worker.progress
        progress.advance(total.stats, total.steps)
        progress.position = total.position
        progress.updated |= total.updated

    def _reset_optimizer_state(self) -> None:
        state = self.worker.engine.optimizer.state
        state.clear()
        state.update({each: copy.deepcopy(s) for each, s in self._state_after_reset.items()})
