"""One worker's own part in training, which each strategy drives in its way."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path

from dlctl.data.loader import BatchLoader, StepBatches
from dlctl.data.sampler import BatchLayout
from dlctl.errors import LostPeerError, TrainingError
from dlctl.model.batches import example_spec_of, to_device
from dlctl.model.engine import TrainingEngine
from dlctl.model.step_stats import StepStats
from dlctl.spec.run.config import DEFAULT_LOSS
from dlctl.spec.run.factory import Function
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.hooks import HookContext, Hooks
from dlctl.training.lr_scheduler import LRSchedule
from dlctl.training.metrics import WeightedMeans
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime

NOT_FINITE_HINT = "lower the learning rate, set training.clip_norm, or check the data for NaN"


class Trainee:
    def __init__(
        self, post: TaskRuntime, learner: TrainingEngine, feed: BatchLoader, output_dir: Path
    ) -> None:
        config = post.config
        self.post, self.learner, self.feed = post, learner, feed
        self.timeline = post.reporter.timeline
        self.progress = Progress()
        if post.origin:
            self._go_on_from(post.origin)
        if not self._used:
            self.progress.dealt_by = astuple(feed.layout)
        self.checkpoint_is_due: Callable[[int], bool] = lambda step: False
        length = [config.training.epochs, config.training.steps, config.data.drop_last]
        self.shape_of_run = repr([feed.layout, feed.length, *length])
        self.logged_names: set[str] = set()
        """The metrics that hooks have logged."""
        self.hooked_step = 0
        """Under the parameter server, the last step for which this worker has run its hooks."""
        self.means = WeightedMeans()
        """Of what the step function returns beside its loss, over this epoch."""
        self.steps, self.epochs = self._length_of_run()
        self.rates_at_first = [dict(group) for group in learner.optimizer.param_groups]
        self.schedule = LRSchedule(config.scheduler, learner.optimizer, self.steps, self.epochs)
        self.context = HookContext(
            model=learner.model,
            optimizer=learner.optimizer,
            rank=post.rank,
            world_size=post.size,
            output_dir=output_dir,
            device=post.device,
            step=self.progress.step,
            epoch=self.progress.epoch,
            metrics=self.progress.metrics,
            _record=self._record,
        )
        self.hooks = Hooks(post, self.context)
        self._is_first_batch = post.rank == 0
        self._work: Generator[StepBatches, None, None] | None = None

    def next_work(self, numbers: Iterator[int] | None = None) -> StepBatches | None:
        """None once its data is through for this epoch. `numbers` counts at the first call."""
        progress = self.progress
        self.timeline.enter("data")
        if self._work is None:
            self._work = self.feed.steps(
                progress.epoch,
                progress.position,
                used=list(progress.used),
                numbers=numbers,
                dealt_by=BatchLayout(*progress.dealt_by) if progress.dealt_by else None,
            )
        work = next(self._work, None)
        self.timeline.enter("compute")
        self.context.batch = None
        if work and work.batches:
            last = work.batches[-1]
            self.context.batch = to_device(last.data, self.post.device)
            work.batches[-1] = last._replace(data=self.context.batch)
            if self._is_first_batch and self.context.batch is not None:
                self._look_at_first_batch()
        return work

    def _record(self, values: dict[str, float]) -> None:
        self.logged_names |= values.keys()
        self.post.reporter.metrics("hook", values, self.context.step)

    def _look_at_first_batch(self) -> None:
        self._is_first_batch, config, batch = False, self.post.config, self.context.batch
        if config.example is None:  # the run folder should say it, even with no memory check
            resolved = config.model_copy(update={"example": example_spec_of(batch)})
            self.post.reporter.once("example", example=resolved.to_data()["example"])
        has_own_loss = config.loss and config.loss != Function.model_validate(DEFAULT_LOSS)
        if has_own_loss and isinstance(batch, Mapping):
            text = "loss has no effect, as the model gives the loss of a mapping batch; use `step`"
            self.post.reporter.once("warning", text=text)

    @property
    def epoch_is_through(self) -> bool:
        """As far as the data's length can tell, without reading on."""
        return self._used >= self.feed.end_of_epoch(self.progress.position)

    @property
    def _used(self) -> int:
        return self.progress.position + sum(end - start for start, end in self.progress.used)

    def wants_pause(self, step: int) -> bool:
        return self.post.rescue.pause_wanted or self.checkpoint_is_due(step)

    def begin_epoch(self, epoch: int) -> None:
        self.stop_loading()
        self.progress.begin_epoch(epoch)
        self.progress.dealt_by = astuple(self.feed.layout)
        self.means = WeightedMeans()

    def stop_loading(self) -> None:
        if self._work:
            self._work.close()
        self._work = None

    def update(self, total: StepStats, own: StepStats) -> None:
        """Apply the gradient that is in the parameters, which is that of `total`."""
        learner = self.learner
        check_finite(own, total)
        self.context.loss = total.loss
        if total.weight and learner.has_gradients():
            learner.clip_gradients()
            self.hooks.call("pre_update")
            learner.optimizer_step()
            self.progress.updated = True
        else:
            learner.model.zero_grad()

    def stepped(self, step: int, own: StepStats, *, call_hooks: bool = True) -> None:
        """End a step that had this worker's batches in it: its schedule, hooks and report."""
        for name, weighted_mean in own.weighted_means.items():
            self.means.add(name, weighted_mean, own.weight)
        self.means.skip(own.skipped)
        rate = self.learner.optimizer.param_groups[0].get("lr")
        rate = None if rate is None else float(rate)
        self.schedule.come_to(step, self.context.loss)
        self.context.step = step
        if call_hooks:  # before the report, as their time and their errors are this step's
            self.post.reporter.step = step - 1
            self.hooks.call("post_update")
        self.post.reporter.stepped(step, own.examples, rate)

    def come_to(self, step: int) -> None:
        self.schedule.come_to(step, self.context.loss)
        self.context.step = self.post.reporter.step = step

    def _go_on_from(self, origin: ResumePoint) -> None:
        progress = self.progress = Progress(**origin.course["progress"])
        progress.stopping &= not origin.is_resumed
        is_resized = self._used and progress.dealt_by != astuple(self.feed.layout)
        if is_resized and self.feed.source.is_per_rank:
            progress.begin_epoch(progress.epoch)
            text = f"epoch {progress.epoch + 1} starts again, as data.train makes other shares now"
            self.post.reporter.once("warning", text=text)

    def _length_of_run(self) -> tuple[int | None, int | None]:
        """Steps and epochs; a stream leaves one of them unknown."""
        config, progress, length = self.post.config, self.progress, self.feed.expected_length
        steps, epochs = config.training.steps, config.training.epochs
        if length is None:
            return steps, None if steps else epochs
        layout, drop_last = self.feed.layout, config.data.drop_last
        count = layout.worker_steps_in if config.strategy.is_async else layout.steps_in
        per_epoch = count(length, drop_last)
        after_this = progress.step + count(max(0, length - self._used), drop_last)
        if steps:
            return steps, progress.epoch + 1 + max(0, math.ceil((steps - after_this) / per_epoch))
        shape, planned = self.post.origin.course["length"] if self.post.origin else (None, None)
        if shape == self.shape_of_run:
            return planned, epochs
        return max(progress.step, after_this + (epochs - progress.epoch - 1) * per_epoch), epochs


def check_finite(own: StepStats, total: StepStats) -> None:
    if not math.isfinite(own.weighted_loss):
        raise TrainingError(f"the loss is {own.loss}, which is not finite", NOT_FINITE_HINT)
    if not math.isfinite(total.weighted_loss):
        raise LostPeerError("the workers' combined loss is not finite")
