"""The parameter-averaging strategy: local SGD, or DiLoCo if there is an outer optimizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dlctl import torch_compat
from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import any_rank
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors
from dlctl.training.sharding.engine import ShardedEngine
from dlctl.training.strategies.averaging.optimizer_state import average_optimizer_state
from dlctl.training.strategies.averaging.outer_optimizer import GlobalParams
from dlctl.training.strategies.averaging.reduce import HierarchicalReducer
from dlctl.training.strategies.base import StepOutcome, Strategy, sync_initial_weights
from dlctl.training.worker_state import WorkerState


@dataclass
class _Round:
    """What one worker has done in a round, or what all workers have done together."""

    steps: int = 0
    position: int = 0
    stats: StepStats = field(default_factory=StepStats)
    updated: bool = False
    has_more_data: bool = True
    wants_sync_point: bool = False


class AveragingStrategy(Strategy):
    """Each worker takes a round of steps with its own optimizer, and then all average their models.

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
        self._state_after_reset = {
            parameter: copy.deepcopy(state)
            for parameter, state in worker.engine.optimizer.state.items()
            if settings.optimizer_state == "reset"
        }

    def begin_steps(self, until: float) -> None:
        super().begin_steps(until)
        self._round = _Round(position=self.worker.progress.position)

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
            self._round = _Round(position=progress.position)

    def on_commit(self) -> None:
        self._global.copy_from_model()

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._global.values

    def state_dict(self) -> dict[str, Any]:
        return {"momentum": self._global.momentum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._global.load_momentum(state.get("momentum", {}))

    def _end_round(self, local: _Round) -> None:
        """Average the workers' models, and commit the round. This is a collective."""
        worker, runtime, timeline = self.worker, self.runtime, self.worker.timeline
        self._global.check_model_is_finite()
        local.updated = worker.progress.updated
        local.wants_sync_point = worker.hook_context.stop_wanted or worker.wants_sync_point(
            worker.progress.step + local.steps
        )

        timeline.enter("waiting")
        total, weights, changed = self._gather_rounds(local)
        self._is_out_of_data = not total.has_more_data
        self._sync_point_requested = total.wants_sync_point
        if not total.steps:
            return

        timeline.enter("communication")
        shares = [weight / (total.stats.weight or 1) for weight in weights]
        deltas = None
        # A single replica skips the arithmetic, so that its result is exactly plain PyTorch's.
        if len(self._replicas) > 1 or self.settings.outer:
            deltas = self._global.average_deltas(changed, shares, runtime.rank)
        if self.settings.optimizer_state == "average" and len(self._replicas) > 1:
            average_optimizer_state(worker.engine.optimizer, shares, runtime.rank, self._reducer)
        if runtime.device.type == "cuda":  # No work that may still be stuck gets committed.
            torch.cuda.current_stream().synchronize()

        timeline.enter("compute")
        with worker.saver.updating():
            if deltas:
                self._global.outer_step(deltas)
            del deltas
            self._count_round(total)
            if has_hooks := worker.hooks.has("on_round"):
                worker.saver.require_confirmation()
                timeline.begin_phase("round")
                worker.hooks.call("on_round")
                timeline.begin_phase("step")
        if has_hooks:
            self._sync_point_requested |= any_rank(worker.hook_context.stop_wanted)[0]
            worker.saver.confirm()  # That collective shows that all workers finished their hooks.

    def _count_round(self, total: _Round) -> None:
        worker, progress = self.worker, self.worker.progress
        if self.settings.optimizer_state == "reset":
            state = worker.engine.optimizer.state
            state.clear()
            state.update(
                {parameter: copy.deepcopy(s) for parameter, s in self._state_after_reset.items()}
            )
        progress.advance(total.stats, total.steps)
        progress.position, progress.updated = total.position, total.updated
        worker.hook_context.loss = total.stats.loss
        worker.advance_to(progress.step)

    def _gather_rounds(self, local: _Round) -> tuple[_Round, list[float], list[bool]]:
        """Return the combined round, each rank's replica's weight, and which tensors changed."""
        stats, workers = local.stats, self.runtime.world_size
        row = [stats.examples, stats.weight, stats.weighted_loss, local.steps, local.position]
        row += [local.updated, local.has_more_data, local.wants_sync_point, *self._global.changed()]
        table = torch.empty(workers * len(row), dtype=torch.float64)
        torch_compat.all_gather_single(table, torch.tensor(row, dtype=torch.float64))
        table = table.view(workers, -1)
        steps, position, *flags = map(int, table[:, 3:].amax(0).tolist())
        updated, has_more_data, wants_sync_point, *changed = map(bool, flags)
        total_stats = StepStats(*table[:, :3].sum(0).tolist())
        total = _Round(steps, position, total_stats, updated, has_more_data, wants_sync_point)
        weights = table[:, 1]
        for ranks in self._replicas:
            weights[ranks] = weights[ranks].sum()
        return total, weights.tolist(), changed
