"""A run's worker under the parameter server."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from dlctl import torch_compat
from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import any_rank
from dlctl.errors import TrainingError
from dlctl.model.step_stats import StepStats
from dlctl.training.checkpoints.state_dict import groups_of
from dlctl.training.dataloaders import takes_from_a_queue
from dlctl.training.strategies.base import Strategy
from dlctl.training.strategies.parameter_server.client import Client
from dlctl.training.strategies.parameter_server.sequencer import Order
from dlctl.training.strategies.parameter_server.shard import Message, rates_of
from dlctl.training.worker_state import NOT_FINITE_HINT, Trainee, check_finite


class ParameterServerWorker(Strategy):
    def __init__(self, trainee: Trainee) -> None:
        self._trainee, post = trainee, trainee.post
        self._set_here = {"lr"}
        self._is_async = post.config.strategy.is_async
        self._client = Client(
            trainee.learner.model,
            post.name,
            [holder.name for holder in post.with_role("ps")],
            post.line,
            gives_weights=post.rank == 0 and not post.origin,
            compressed=post.config.strategy.compression == "bf16",
        )
        if post.origin and trainee.hooks.has("post_update"):
            self._redo_hooks()

    def train(self, until: float) -> bool:
        trainee, client = self._trainee, self._client
        trainee.timeline.enter("waiting")
        order, through = client.ask("begin", until=until), False
        with trainee.post.rescue.updating():
            self._catch_up()
        while order.go and not trainee.context.stop_wanted:
            if (work := self._next_work()) is None:
                through = True
                break
            order = self._step(work)
        trainee.timeline.enter("waiting")
        order = client.ask("rest", empty=through, pause=trainee.context.stop_wanted)
        with trainee.post.rescue.updating():
            self._catch_up()
        return order.through or trainee.epoch_is_through

    def note_pause(self, course: Callable[[], dict[str, Any]], save: bool) -> None:
        if self._trainee.post.rank == 0:
            self._client.ask("note", facts={"course": course(), "save": save})
        any_rank(True)  # no gradient may come before the note

    def finish(self) -> None:
        self._client.ask("leave")

    def _redo_hooks(self) -> None:
        """Call `post_update` for a step that the ps tasks counted just before this worker died."""
        trainee, step = self._trainee, self._last_unconfirmed_step()
        if step is not None:
            trainee.context.step = step
            with trainee.post.rescue.reading():
                trainee.hooks.call("post_update")
            trainee.context.step, trainee.hooked_step = trainee.progress.step, step
        any_rank(True)  # nothing is saved before all have done so

    def _last_unconfirmed_step(self) -> int | None:
        """Return this worker's last counted step, unless its hooks are known to have run."""
        trainee, post = self._trainee, self._trainee.post
        steps = post.origin.course.get("unconfirmed", {}) if post.origin else {}
        step = steps.get(str(post.name))
        is_missing = step is not None and trainee.hooked_step < step
        if not self._is_async:  # hooks may use collectives, so all run them or none
            [is_missing] = any_rank(is_missing)
            step = max(steps.values(), default=None)
        return step if is_missing else None

    def _next_work(self) -> StepBatches | None:
        trainee = self._trainee
        queued = takes_from_a_queue(trainee.feed.source, trainee.post)
        numbers = (
            self._from_the_queue() if queued else self._not_yet_taken(trainee.progress.position)
        )
        while work := trainee.next_work(numbers):
            if work.batches if self._is_async else work.end > trainee.progress.position:
                return work
        return None

    def _from_the_queue(self) -> Iterator[int]:
        store, epoch = torch_compat.default_store(), self._trainee.progress.epoch
        return (store.add(f"next-step/{epoch}", 1) - 1 for _ in itertools.count())

    def _not_yet_taken(self, start: int) -> Iterator[int]:
        """A straggler loads no batch of the steps that were taken without it."""
        progress, size, number = self._trainee.progress, self._trainee.feed.layout.step_size, -1
        while True:
            yield (number := max(number + 1, (progress.position - start) // size))

    def _step(self, work: StepBatches) -> Order:
        trainee, client = self._trainee, self._client
        own = trainee.learner.forward_backward(work.with_padding)
        self._prepare_gradients(own)
        trainee.timeline.enter("communication")
        order = client.push(
            own,
            self._rates(),
            position=0 if self._is_async else work.end,
            spans=work.spans if self._is_async else (),
            pause=trainee.wants_pause(trainee.progress.step),
        )
        trainee.timeline.enter("compute")
        trainee.timeline.waited(client.reply["held"])
        with trainee.post.rescue.updating():
            self._catch_up()
            if order.applied:
                trainee.context.loss = own.loss if self._is_async else client.reply["loss"]
            counted = own if order.applied else StepStats()
            trainee.stepped(trainee.progress.step, counted, call_hooks=order.applied)
            trainee.hooked_step = trainee.progress.step
        return order

    def _rates(self) -> list[Message]:
        """Only what this worker has set: the ps tasks' optimizer may adapt the rest by itself."""
        optimizer, model = self._trainee.learner.optimizer, self._trainee.learner.model
        at_first, sent = self._trainee.rates_at_first, []
        for number, group in enumerate(optimizer.param_groups):
            rates = rates_of(group)
            if number >= len(at_first):
                sent.append(rates | {"params": groups_of(optimizer, model)[number]["params"]})
                continue
            self._set_here |= {key for key in rates if rates[key] != at_first[number].get(key)}
            sent.append({key: rates[key] for key in self._set_here & rates.keys()})
        return sent

    def _prepare_gradients(self, own: StepStats) -> None:
        trainee, learner = self._trainee, self._trainee.learner
        check_finite(own, own)
        trainee.context.loss = own.loss
        if not learner.has_gradients():
            return
        learner.clip_gradients() if self._is_async else learner.scaler.unscale_(learner.optimizer)
        trainee.hooks.call("pre_update")
        if not self._client.gradients_are_finite():
            if not learner.scaler.is_enabled():
                raise TrainingError("its gradient is not finite", NOT_FINITE_HINT)
            learner.model.zero_grad()  # fp16 overflowed, and the scale comes down
        learner.scaler.update()

    def _catch_up(self) -> None:
        trainee, progress, reply = self._trainee, self._trainee.progress, self._client.reply
        progress.step, progress.examples, progress.weight, progress.weighted_loss = reply["sums"]
        progress.position, progress.updated = reply["place"]
        progress.used, trainee.context.loss = reply["used"] or progress.used, reply["loss"]
        trainee.come_to(progress.step)
