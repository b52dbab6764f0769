"""A worker's rounds: some steps of its own, then the mean with all the others."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dlctl import torch_compat
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors
from dlctl.training.strategies.averaging.optimizer_state import average_state
from dlctl.training.strategies.averaging.outer_optimizer import Anchor
from dlctl.training.strategies.averaging.reduce import Tree
from dlctl.training.strategies.base import Strategy, start_alike
from dlctl.training.worker_state import Trainee


@dataclass
class _Round:
    """What one worker did in it, or all of them."""

    steps: int = 0
    position: int = 0
    tally: StepStats = field(default_factory=StepStats)
    updated: bool = False
    has_more: bool = True
    pause: bool = False


class Averaging(Strategy):
    has_own_optimizer = True

    def __init__(self, trainee: Trainee) -> None:
        self._trainee, self._post = trainee, trainee.post
        self._settings = settings = trainee.post.config.strategy
        tensors = ModelTensors(trainee.learner.model)
        start_alike(self._post, tensors)
        self._tree = Tree([each.host for each in self._post.colleagues], settings.aggregation_depth)
        self._anchor = Anchor(tensors, settings, self._tree, self._post.device)
        self._new_state = {
            parameter: copy.deepcopy(state)
            for parameter, state in trainee.learner.optimizer.state.items()
            if settings.optimizer_state == "reset"
        }

    def train(self, until: float) -> bool:
        trainee, progress = self._trainee, self._trainee.progress
        while not trainee.epoch_is_through:
            if progress.step >= until:
                return False
            steps = int(min(self._settings.averaging_frequency, until - progress.step))
            whole = self._average(self._steps_alone(steps))
            if not whole.has_more:
                break
            if whole.pause:
                return trainee.epoch_is_through
        return True

    def note_commit(self) -> None:
        self._anchor.follow()

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._anchor.values

    def state(self) -> dict[str, Any]:
        return {"momentum": self._anchor.momentum}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, velocity in state.get("momentum", {}).items():
            self._anchor.momentum[name] = velocity.to(self._post.device, copy=True)

    def _steps_alone(self, steps: int) -> _Round:
        trainee, progress = self._trainee, self._trainee.progress
        own = _Round(position=progress.position)
        while own.steps < steps:
            if (work := trainee.next_work()) is None:
                own.has_more = False
                break
            tally = trainee.learner.forward_backward(work.with_padding)
            own.steps, own.position = own.steps + 1, work.end
            own.tally.add(tally)
            with self._post.rescue.updating(commits=False):
                self._anchor.hold_trainable()
                trainee.update(tally, tally)
                trainee.stepped(progress.step + own.steps, tally)
        self._anchor.check_finite()
        own.updated = progress.updated
        own.pause = trainee.context.stop_wanted or trainee.wants_pause(progress.step + own.steps)
        return own

    def _average(self, own: _Round) -> _Round:
        trainee, post = self._trainee, self._post
        trainee.timeline.enter("waiting")
        whole, weights, changed = self._compare(own)
        if not whole.steps:
            return whole
        trainee.timeline.enter("communication")
        shares = [weight / (whole.tally.weight or 1) for weight in weights]
        # A worker alone is its own mean, to the last bit.
        moves = post.size > 1 or self._settings.outer
        changes = self._anchor.mean_changes(changed, shares, post.rank) if moves else None
        if self._settings.optimizer_state == "average" and post.size > 1:
            average_state(trainee.learner.optimizer, shares, post.rank, self._tree, post.device)
        if post.device.type == "cuda":  # nothing is committed that may still be stuck
            torch.cuda.current_stream().synchronize()
        trainee.timeline.enter("compute")
        with post.rescue.updating():
            if changes:
                self._anchor.move(changes)
            del changes
            self._commit(whole)
            if has_hooks := trainee.hooks.has("on_round"):
                post.rescue.require_confirmation()
                trainee.timeline.begin("round")
                trainee.hooks.call("on_round")
                trainee.timeline.begin("step")
        whole.pause = (has_hooks and trainee.hooks.stop_wanted()) or whole.pause
        return whole

    def _commit(self, whole: _Round) -> None:
        trainee, progress = self._trainee, self._trainee.progress
        if self._settings.optimizer_state == "reset":
            state = trainee.learner.optimizer.state
            state.clear()
            state.update({each: copy.deepcopy(new) for each, new in self._new_state.items()})
        progress.advance(whole.tally, whole.steps)
        progress.position, progress.updated = whole.position, whole.updated
        trainee.context.loss = whole.tally.loss
        trainee.come_to(progress.step)

    def _compare(self, own: _Round) -> tuple[_Round, list[float], list[bool]]:
        """The round of all workers, each one's weight in it, and which tensors any changed."""
        tally = own.tally
        row = [tally.examples, tally.weight, tally.weighted_loss, own.steps, own.position]
        row += [own.updated, own.has_more, own.pause, *self._anchor.changed()]
        table = torch.empty(self._post.size * len(row), dtype=torch.float64)
        torch_compat.all_gather_single(table, torch.tensor(row, dtype=torch.float64))
        table = table.view(self._post.size, -1)
        steps, position, *flags = map(int, table[:, 3:].amax(0).tolist())
        updated, has_more, pause, *changed = map(bool, flags)
        total = StepStats(*table[:, :3].sum(0).tolist())
        whole = _Round(steps, position, total, updated, has_more, pause)
        return whole, table[:, 1].tolist(), changed
