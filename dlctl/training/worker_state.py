"""The state of one worker, which the trainer, the strategy and the checkpointer share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path

from dlctl.data.loader import BatchLoader, StepBatches
from dlctl.data.sampler import BatchLayout
from dlctl.distributed.collectives import all_gather_json
from dlctl.model.batches import example_spec_of, to_device
from dlctl.model.engine import TrainingEngine
from dlctl.model.frozen_weights import FrozenWeights
from dlctl.spec.run.config import DEFAULT_LOSS
from dlctl.spec.run.factory import Function
from dlctl.training.checkpoints.interval import CheckpointInterval
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.hooks import HookContext, HookRunner
from dlctl.training.lr_scheduler import LRSchedule
from dlctl.training.metrics import WeightedMeans
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.engine import ShardedEngine


class WorkerState:
    """Holds a worker's model, optimizer, schedule, hooks and position in the data.

    It takes no steps itself, and never calls the trainer or the strategy.
    """

    def __init__(
        self,
        runtime: TaskRuntime,
        checkpoints: CheckpointManager,
        engine: TrainingEngine,
        frozen: FrozenWeights,
        loader: BatchLoader,
        output_dir: Path,
    ) -> None:
        config = runtime.config
        self.runtime, self.timeline = runtime, runtime.timeline
        self.checkpoints, self.saver = checkpoints, checkpoints.saver
        self.engine, self.frozen, self.loader = engine, frozen, loader
        self.sharded = engine.sharded if isinstance(engine, ShardedEngine) else None
        """The sharded form of the model, or None if this worker holds all of it."""
        self.checkpoint_interval = CheckpointInterval(config.checkpoint.every)

        self.progress = Progress()
        if checkpoints.resume_point:
            self._restore_progress(checkpoints.resume_point)
        if not self._examples_consumed:
            self.progress.epoch_layout = astuple(loader.layout)
        self.length_settings = self._describe_length_settings()
        self.total_steps, self.total_epochs = self._plan_length()

        self.epoch_metrics = WeightedMeans()
        """This epoch's means of what the step function returns besides its loss."""
        self.initial_param_groups = [dict(group) for group in engine.optimizer.param_groups]
        """The optimizer's groups as they were before the scheduler or a hook changed them."""
        self.lr_schedule = LRSchedule(
            config.scheduler, engine.optimizer, self.total_steps, self.total_epochs
        )

        self.hook_metric_names: set[str] = set()
        """The names of the metrics that hooks have logged."""
        self.last_hooked_step = 0
        """Under the parameter server, the last step for which this worker has run its hooks."""
        self.hook_context = HookContext(
            model=engine.model,
            optimizer=engine.optimizer,
            rank=runtime.rank,
            world_size=runtime.world_size,
            output_dir=output_dir,
            device=runtime.device,
            step=self.progress.step,
            epoch=self.progress.epoch,
            metrics=self.progress.metrics,
            _record=self._record_hook_metrics,
        )
        around = self.sharded.running_hooks if self.sharded else contextlib.nullcontext
        self.hooks = HookRunner(config, self.hook_context, runtime.reporter, around)
        if self.sharded and config.hooks:  # A factory may give each worker another hook.
            self.hooks.use_points_of_all_workers()
        self.saver.close_hooks = self.hooks.close

        self._inspects_next_batch = runtime.rank == 0
        self._epoch_steps: Generator[StepBatches, None, None] | None = None

    def next_batches(self, step_numbers: Iterator[int] | None = None) -> StepBatches | None:
        """Load this worker's batches for its next step, or return None if the epoch has no more.

        `step_numbers` chooses among the epoch's steps. Only an epoch's first call reads it.
        """
        progress, context = self.progress, self.hook_context
        self.timeline.enter("data")
        if self._epoch_steps is None:
            self._epoch_steps = self.loader.steps(
                progress.epoch,
                progress.position,
                used=list(progress.consumed),
                numbers=step_numbers,
                initial_layout=BatchLayout(*progress.epoch_layout)
                if progress.epoch_layout
                else None,
            )
        step = next(self._epoch_steps, None)
        self.timeline.enter("compute")
        context.batch = None
        if step and step.batches:
            last = step.batches[-1]
            context.batch = to_device(last.data, self.runtime.device)
            step.batches[-1] = last._replace(data=context.batch)
            if self._inspects_next_batch and context.batch is not None:
                self._inspect_first_batch()
        return step

    @property
    def epoch_is_complete(self) -> bool:
        """Whether the data's length shows that the epoch has ended. A stream never shows that."""
        return self._examples_consumed >= self.loader.end_of_epoch(self.progress.position)

    def begin_epoch(self, epoch: int) -> None:
        self.stop_loading()
        self.progress.begin_epoch(epoch)
        self.progress.epoch_layout = astuple(self.loader.layout)
        self.epoch_metrics = WeightedMeans()

    def stop_loading(self) -> None:
        if self._epoch_steps:
            self._epoch_steps.close()
        self._epoch_steps = None

    def advance_to(self, step: int) -> None:
        """Move the schedule and the step counters to a step that other workers have reached."""
        self.lr_schedule.advance_to(step, self.hook_context.loss)
        self.hook_context.step = self.runtime.reporter.step = step

    def base_weights(self) -> set[str]:
        """Return the weights that a pretrained run's files leave out, as the base model has them.

        Under sharding, this is a collective.
        """
        if not self.runtime.config.pretrained:
            return set()
        names = set(self.frozen.unchanged())
        if self.sharded:
            names = names.intersection(*all_gather_json(sorted(names)))
            self.frozen.keep_only(names)
        return names

    def checkpoint_is_due(self, step: int) -> bool:
        """Return whether to save. A save that is due by time waits for the last one to finish."""
        interval = self.checkpoint_interval
        by_time = step < interval.due_step
        return interval.is_due(step) and not (by_time and self.checkpoints.is_busy)

    def wants_sync_point(self, step: int) -> bool:
        """Return whether this worker needs all workers to stop, for a checkpoint or a pause."""
        return self.saver.pause_requested or self.checkpoint_is_due(step)

    @property
    def _examples_consumed(self) -> int:
        return self.progress.position + sum(end - start for start, end in self.progress.consumed)

    def _record_hook_metrics(self, values: dict[str, float]) -> None:
        self.hook_metric_names |= values.keys()
        self.runtime.reporter.report_metrics("hook", values, self.hook_context.step)

    def _inspect_first_batch(self) -> None:
        self._inspects_next_batch = False
        config, reporter, batch = (
            self.runtime.config,
            self.runtime.reporter,
            self.hook_context.batch,
        )
        if config.example is None:  # The run folder records it even without a memory check.
            resolved = config.model_copy(update={"example": example_spec_of(batch)})
            reporter.emit_for_run({"type": "example", "example": resolved.to_data()["example"]})
        has_custom_loss = config.loss and config.loss != Function.model_validate(DEFAULT_LOSS)
        if has_custom_loss and isinstance(batch, Mapping):
            reporter.warn(
                "loss has no effect, as the model gives the loss of a mapping batch; use `step`"
            )

    def _restore_progress(self, checkpoint: ResumePoint) -> None:
        progress = self.progress = Progress.from_state_dict(checkpoint.train_state["progress"])
        progress.stopping &= not checkpoint.is_manual
        is_resized = self._examples_consumed and progress.epoch_layout != astuple(
            self.loader.layout
        )
        if is_resized and self.loader.source.is_per_rank:
            progress.begin_epoch(progress.epoch)
            self.runtime.reporter.warn(
                f"epoch {progress.epoch + 1} starts again, as data.train makes other shares now"
            )

    def _describe_length_settings(self) -> str:
        """Describe all that decides the number of steps. Checkpoints store this frozen text."""
        config, layout = self.runtime.config, self.loader.layout
        others = [
            self.loader.length,
            config.training.epochs,
            config.training.steps,
            config.data.drop_last,
        ]
        stored_layout = (
            f"Layout(workers={layout.workers!r}, batch_size={layout.batch_size!r}, "
            f"accumulate={layout.accumulate!r}, weights={layout.weights!r})"
        )
        return f"[{', '.join([stored_layout, *map(repr, others)])}]"

    def _plan_length(self) -> tuple[int | None, int | None]:
        """Return the run's total steps and epochs. With a stream, one of them is unknown."""
        config, progress, length = self.runtime.config, self.progress, self.loader.expected_length
        steps, epochs = config.training.steps, config.training.epochs
        if length is None:
            return steps, None if steps else epochs
        layout, drop_last = self.loader.layout, config.data.drop_last
        count_steps = layout.worker_steps_in if config.strategy.is_async else layout.steps_in
        per_epoch = count_steps(length, drop_last)
        examples_left = max(0, length - self._examples_consumed)
        at_epoch_end = progress.step + count_steps(examples_left, drop_last)
        if steps:
            return steps, progress.epoch + 1 + max(0, math.ceil((steps - at_epoch_end) / per_epoch))
        if checkpoint := self.checkpoints.resume_point:
            saved_settings, planned_steps = checkpoint.train_state["length"]
            if saved_settings == self.length_settings:
                return planned_steps, epochs
        return max(progress.step, at_epoch_end + (epochs - progress.epoch - 1) * per_epoch), epochs
