"""A worker's training loop. `Trainer.train_step` is one step, whatever the strategy."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from dlctl.distributed.collectives import all_gather_json, any_rank
from dlctl.errors import TrainingError
from dlctl.model.optimizers import has_train_eval_modes, set_training
from dlctl.model.seeding import derive_seed, seed_everything
from dlctl.model.step_stats import check_loss_is_finite
from dlctl.spec.units import pluralize
from dlctl.training.checkpointer import Checkpointer
from dlctl.training.checkpoints.best import BestWeights, report_missing_metric
from dlctl.training.evaluation.early_stopping import should_stop_early
from dlctl.training.evaluation.evaluators import Evaluator
from dlctl.training.metrics import SKIPPED_BATCHES
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import WorkerState


class Trainer:
    """Runs a worker's steps, and stops at sync points to evaluate, end an epoch or save.

    At a sync point, all workers have the same progress. The trainer keeps all its state
    in `WorkerState`, so it can resume from any committed step.
    """

    def __init__(
        self,
        worker: WorkerState,
        strategy: Strategy,
        evaluator: Evaluator | None,
        checkpointer: Checkpointer,
    ) -> None:
        self._worker, self._strategy = worker, strategy
        self._evaluator, self._checkpointer = evaluator, checkpointer
        self._config, self._reporter = worker.runtime.config, worker.runtime.reporter
        self._engine, self._progress = worker.engine, worker.progress
        self._hooks, self._hook_context = worker.hooks, worker.hook_context
        self._saver, self._timeline = worker.saver, worker.timeline
        self._best = BestWeights(
            worker.runtime,
            worker.checkpoints.storage,
            worker.engine.model,
            worker.base_weights,
            worker.sharded,
        )

    def train(self) -> None:
        """Train until the run's last step or epoch, or until a hook stops it."""
        worker, progress, context = self._worker, self._progress, self._hook_context
        self._engine.model.train()
        with self._saver.updating():
            self._reporter.track(progress)
        self._checkpointer.at_sync_point(save=False)
        while not self._is_done():
            self._reporter.set_activity("training")
            self._timeline.begin_phase("step")
            context.epoch = progress.epoch
            epoch_is_complete = not self._has_no_steps_left() and self._train_to_sync_point()

            self._timeline.enter("waiting")
            stop, pause = any_rank(self._wants_stop(), self._saver.pause_requested)
            self._record_stop(stop)
            if pause:
                self._checkpointer.at_sync_point(save=True)
                self._saver.save_and_exit(0)
            if epoch_is_complete or self._has_no_steps_left():
                with self._optimizer_in_eval_mode():
                    self._end_epoch(epoch_is_complete)
            elif self._evaluation_is_due():
                with self._optimizer_in_eval_mode():
                    self._evaluate_within_epoch()

            self._timeline.enter("waiting")
            stop, save = any_rank(self._wants_stop(), worker.checkpoint_is_due(progress.step))
            self._saver.confirm()  # That collective shows that all workers finished their hooks.
            self._record_stop(stop)
            self._checkpointer.at_sync_point(save=save or self._is_done())
        self._finish()

    def _train_to_sync_point(self) -> bool:
        """Take steps until the next sync point, and return whether the epoch is complete."""
        strategy = self._strategy
        strategy.begin_steps(until=self._next_sync_point())
        while strategy.should_step():
            self.train_step()
            strategy.after_step()
        return strategy.end_steps()

    def train_step(self) -> None:
        """Take one step: load batches, compute gradients, update the weights, and report."""
        worker, strategy, engine = self._worker, self._strategy, self._engine
        hooks, context = self._hooks, self._hook_context

        # The forward and backward passes, and whatever exchange of gradients the strategy has.
        batches = strategy.next_batches()
        outcome = strategy.forward_backward(batches)
        if outcome is None:  # The epoch has no more data.
            return
        local, total = outcome.local, outcome.total

        # The rest changes checkpointed state, so an emergency save sees all of it or none of it.
        with self._saver.updating(commits=not strategy.syncs_in_rounds):
            if total is not None:  # Otherwise, ps tasks have already made the update.
                strategy.before_update()
                check_loss_is_finite(local, total)
                context.loss = total.loss
                if total.weight and engine.has_gradients():
                    engine.clip_gradients()
                    hooks.call("pre_update")
                    engine.optimizer_step()
                    self._progress.updated = True
                else:
                    engine.model.zero_grad()

            step = strategy.count_step(batches, outcome)
            worker.epoch_metrics.add_step(local)
            learning_rate = engine.learning_rate()
            worker.lr_schedule.advance_to(step, context.loss)
            context.step = step

            # The hooks run before the report, so that their time and errors belong to this step.
            if outcome.is_applied:
                self._reporter.step = step - 1
                hooks.call("post_update")
            self._reporter.report_step(step, local.examples, learning_rate)

    # When to stop

    def _wants_stop(self) -> bool:
        return self._hook_context.stop_wanted and self._strategy.has_one_model

    def _record_stop(self, stop: bool) -> None:
        if stop:
            with self._saver.updating():
                self._progress.stopping = True

    def _has_no_steps_left(self) -> bool:
        progress, training = self._progress, self._config.training
        if training.steps:
            return progress.stopping or progress.step >= training.steps
        return progress.stopping or progress.epoch >= training.epochs

    def _is_done(self) -> bool:
        return self._has_no_steps_left() and self._progress.summarized_at == self._progress.step

    def _evaluation_is_due(self) -> bool:
        every, progress = self._config.training.eval_every, self._progress
        is_eval_step = bool(every and progress.step and progress.step % every == 0)
        return is_eval_step and progress.evaluated_at != progress.step

    def _next_sync_point(self) -> float:
        """Return the next step at which the workers must evaluate, save or finish."""
        step, training = self._progress.step, self._config.training
        if self._evaluation_is_due():
            return step
        every = training.eval_every
        steps = [step - step % every + every if every else math.inf]
        if not self._strategy.syncs_in_rounds:  # A checkpoint must not cut a round short.
            steps.append(self._worker.checkpoint_interval.due_step)
        return min(*steps, training.steps or math.inf)

    # The work at a sync point

    @contextlib.contextmanager
    def _optimizer_in_eval_mode(self) -> Iterator[None]:
        """Let a schedule-free optimizer swap in its averaged weights for the length of the block.

        A checkpoint must hold the training weights, so nothing can be saved until they are back.
        One is therefore saved first.
        """
        optimizer = self._engine.optimizer
        if not has_train_eval_modes(optimizer):
            yield
            return
        self._checkpointer.at_sync_point(save=True)
        with self._saver.updating(commits=False):
            self._saver.require_confirmation()
            set_training(optimizer, False)
        yield
        with self._saver.updating():
            set_training(optimizer, True)

    def _evaluate_within_epoch(self) -> None:
        self._timeline.begin_phase("evaluation")
        scores = self._evaluate()
        with self._saver.updating():
            self._record_metrics("eval", scores, {})
            self._check_early_stopping(scores, complete=False)
        self._best.save_if_best(self._progress.metrics, self._progress, complete=False)

    def _end_epoch(self, is_complete: bool) -> None:
        """Evaluate, and report the epoch's metrics. A run's last epoch may be incomplete."""
        worker, progress, evaluator = self._worker, self._progress, self._evaluator
        if is_complete and progress.step == progress.epoch_start[0]:
            again = "return a data set that can be read again"
            hint = again if progress.epoch else "check its factory, and data.drop_last"
            raise TrainingError(f"data.train gave no examples in epoch {progress.epoch + 1}", hint)
        self._timeline.begin_phase("epoch")
        loss = {} if progress.epoch_loss is None else {"loss": progress.epoch_loss}
        means = loss | worker.epoch_metrics.over_all_workers()
        if SKIPPED_BATCHES in means and not progress.updated:
            hint = "return the loss from `step`; None skips the batch"
            raise TrainingError(f"epoch {progress.epoch + 1} skipped every batch", hint)
        scores = self._evaluate()
        with self._saver.updating():
            self._record_metrics("epoch", scores, means)
            progress.summarized_at = progress.step
            if is_complete:
                # A remote evaluator's score counts only once, or its delay would look like a
                # plateau to the scheduler.
                metrics = scores if evaluator and evaluator.is_remote else progress.metrics
                metrics = metrics | self._hook_metrics()
                worker.lr_schedule.after("epoch", metrics, "eval_loss" if evaluator else "loss")
                self._hooks.call("on_epoch")
                worker.begin_epoch(progress.epoch + 1)
            self._check_early_stopping(scores | means, complete=bool(scores) or not evaluator)
        self._best.save_if_best(progress.metrics, progress, complete=True)

    def _evaluate(self) -> dict[str, float]:
        """Return the new scores, if any. A remote evaluator's scores are from an earlier step."""
        progress, scores = self._progress, {}
        self._timeline.enter("evaluation")
        if self._evaluator and progress.evaluated_at != progress.step:
            scores = self._evaluator.evaluate(progress)
        # The hooks that follow draw the same random numbers, whatever the evaluation drew.
        seed_everything(derive_seed(self._config.training.seed, "pause", progress.step))
        return scores

    def _record_metrics(
        self, source: str, scores: dict[str, float], means: dict[str, float]
    ) -> None:
        """Store and report evaluation `scores` and training `means`, and run `on_eval`."""
        worker, progress = self._worker, self._progress
        self._saver.require_confirmation()
        progress.evaluated_at, progress.sync_points = progress.step, progress.sync_points + 1
        if SKIPPED_BATCHES in means:  # This count covers the whole run, and not only the epoch.
            worker.epoch_metrics.sums.pop(SKIPPED_BATCHES, None)
            means[SKIPPED_BATCHES] += progress.metrics.get(SKIPPED_BATCHES, 0)
        progress.metrics |= means | scores
        scores_are_reported = self._evaluator and self._evaluator.is_remote
        if unreported := means if scores_are_reported else means | scores:
            self._reporter.report_metrics(source, unreported)
        if scores:
            self._hooks.call("on_eval")
            worker.lr_schedule.after("eval", progress.metrics | self._hook_metrics(), "eval_loss")

    def _hook_metrics(self) -> dict[str, float]:
        """Return what rank 0's hooks have logged, if a setting may act on it. This is a collective.

        Each worker's hooks may log different values, but all workers must decide alike.
        """
        config, names = self._config, self._worker.hook_metric_names
        scheduler_metric = getattr(config.scheduler, "metric", None)
        if not (config.hooks and (config.early_stopping or scheduler_metric)):
            return {}
        return all_gather_json({name: self._progress.metrics[name] for name in names})[0]

    def _check_early_stopping(self, metrics: dict[str, float], complete: bool) -> None:
        """Count these new metrics. `complete` means that every metric of the run exists by now."""
        progress, settings = self._progress, self._config.early_stopping
        if not settings or not metrics or self._has_no_steps_left():
            return
        metrics = metrics | self._hook_metrics()
        value = metrics.get(settings.metric)
        if complete and settings.metric not in progress.metrics | metrics:
            runtime = self._worker.runtime
            report_missing_metric(runtime, ("early_stopping",), settings.metric, progress.metrics)
        if value is not None and should_stop_early(settings, value, progress):
            self._hook_context.stop()
            count = pluralize(progress.evaluations_since_best, "evaluation")
            text = f"stopped early at step {progress.step:,}: {settings.metric} has not improved"
            self._reporter.warn(f"{text} for {count}")

    def _finish(self) -> None:
        self._saver.disable()  # The last checkpoint is written, and `on_end` may change the model.
        self._timeline.begin_phase("end")
        self._worker.stop_loading()
        self._strategy.finish()
        if not self._progress.updated:
            raise TrainingError(
                "no step gave a gradient, so nothing was trained",
                "check that some targets are not ignored, and that the loss is not detached",
            )
        self._timeline.enter(None)
        set_training(self._engine.optimizer, False)
        if self._evaluator:
            self._record_metrics("eval", self._evaluator.finish(self._progress), {})
        with self._saver.reading():  # Otherwise a halt could close files that a hook is writing.
            self._hooks.call("on_end")
