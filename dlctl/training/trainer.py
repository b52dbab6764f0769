"""The course of a run on one worker: train, and pause to evaluate, end an epoch or save."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from dlctl.distributed.collectives import all_gather_json, any_rank
from dlctl.errors import TrainingError
from dlctl.model.optimizers import has_train_eval_modes, set_training
from dlctl.model.seeding import derive_seed, seed_everything
from dlctl.spec.units import pluralize
from dlctl.training.checkpointer import Checkpointer
from dlctl.training.checkpoints.best import BestWeights, report_missing_metric
from dlctl.training.evaluation.early_stopping import is_out_of_patience
from dlctl.training.evaluation.evaluators import Scorer
from dlctl.training.metrics import SKIPPED
from dlctl.training.strategies.base import Strategy
from dlctl.training.worker_state import Trainee


class Trainer:
    """It keeps nothing of its own, so it can go on from any state that was committed."""

    def __init__(
        self,
        trainee: Trainee,
        strategy: Strategy,
        scorer: Scorer | None,
        checkpointer: Checkpointer,
    ) -> None:
        self._trainee, self._strategy, self._scorer = trainee, strategy, scorer
        self._checkpointer, self._best = (
            checkpointer,
            BestWeights(trainee.post, trainee.learner.model),
        )
        self._training, self._reporter = trainee.post.config.training, trainee.post.reporter
        self._progress, self._hooks = trainee.progress, trainee.hooks
        self._rescue, self._timeline = trainee.post.rescue, trainee.timeline

    def run(self) -> None:
        trainee, progress = self._trainee, self._progress
        trainee.learner.model.train()
        with self._rescue.updating():
            self._reporter.follow(progress)
        self._checkpointer.after_pause(save=False)
        while not self._is_done():
            self._reporter.doing("training")
            self._timeline.begin("step")
            trainee.context.epoch = progress.epoch
            through = not self._is_over() and self._strategy.train(self._next_pause())
            self._timeline.enter("waiting")
            stop, leave = any_rank(trainee.context.stop_wanted, self._rescue.pause_wanted)
            self._note_stop(stop)
            if leave:
                self._checkpointer.after_pause(save=True)
                self._rescue.leave(0)
            if through or self._is_over():
                with self._optimizer_in_eval_mode():
                    self._sum_up(through)
            elif self._evaluation_is_due():
                with self._optimizer_in_eval_mode():
                    self._evaluate()
            self._timeline.enter("waiting")
            stop, due = any_rank(
                trainee.context.stop_wanted, trainee.checkpoint_is_due(progress.step)
            )
            self._rescue.confirm()
            self._note_stop(stop)
            self._checkpointer.after_pause(save=due or self._is_done())
        self._finish()

    def _note_stop(self, wanted: bool) -> None:
        if wanted:
            with self._rescue.updating():
                self._progress.stopping = True

    def _is_over(self) -> bool:
        progress, training = self._progress, self._training
        if training.steps:
            return progress.stopping or progress.step >= training.steps
        return progress.stopping or progress.epoch >= training.epochs

    def _is_done(self) -> bool:
        return self._is_over() and self._progress.summed_up_at == self._progress.step

    def _evaluation_is_due(self) -> bool:
        every, progress = self._training.eval_every, self._progress
        on_time = bool(every and progress.step and progress.step % every == 0)
        return on_time and progress.evaluated_at != progress.step

    def _next_pause(self) -> float:
        step, every = self._progress.step, self._training.eval_every
        if self._evaluation_is_due():
            return step
        pauses = [step - step % every + every if every else math.inf]
        if not self._strategy.has_own_optimizer:  # a checkpoint must not cut a round short
            pauses.append(self._checkpointer.cadence.due_step)
        return min(*pauses, self._training.steps or math.inf)

    @contextlib.contextmanager
    def _optimizer_in_eval_mode(self) -> Iterator[None]:
        """Let a schedule-free optimizer swap in its averaged weights, which no checkpoint gets."""
        optimizer = self._trainee.learner.optimizer
        if not has_train_eval_modes(optimizer):
            yield
            return
        self._checkpointer.after_pause(save=True)  # nothing can be saved until they are back
        with self._rescue.updating(commits=False):
            self._rescue.require_confirmation()
            set_training(optimizer, False)
        yield
        with self._rescue.updating():
            set_training(optimizer, True)

    def _evaluate(self) -> None:
        self._timeline.begin("evaluation")
        scores = self._scores()
        with self._rescue.updating():
            self._record("eval", scores, {})
            self._mind_early_stopping(scores, complete=False)
        self._best.consider(self._progress.metrics, self._progress, complete=False)

    def _sum_up(self, whole: bool) -> None:
        """An epoch has ended, or the run has in the middle of one."""
        trainee, progress = self._trainee, self._progress
        if whole and progress.step == progress.before_epoch[0]:
            again = "return a data set that can be read again"
            hint = again if progress.epoch else "check its factory, and data.drop_last"
            raise TrainingError(f"data.train gave no examples in epoch {progress.epoch + 1}", hint)
        self._timeline.begin("epoch")
        loss = {} if progress.epoch_loss is None else {"loss": progress.epoch_loss}
        means = loss | trainee.means.over_all_workers()
        if SKIPPED in means and not progress.updated:
            hint = "return the loss from `step`; None skips the batch"
            raise TrainingError(f"epoch {progress.epoch + 1} skipped every batch", hint)
        scores = self._scores()
        with self._rescue.updating():
            self._record("epoch", scores, means)
            progress.summed_up_at = progress.step
            if whole:
                # An evaluator's score counts once, or its delay would look like a plateau.
                known = scores if self._scorer and self._scorer.tells_its_own else progress.metrics
                known = known | self._logged_by_hooks()
                trainee.schedule.after("epoch", known, "eval_loss" if self._scorer else "loss")
                self._hooks.call("on_epoch")
                trainee.begin_epoch(progress.epoch + 1)
            self._mind_early_stopping(scores | means, complete=bool(scores) or not self._scorer)
        self._best.consider(progress.metrics, progress, complete=True)

    def _scores(self) -> dict[str, float]:
        """Those that are new. An evaluator's are of an earlier step."""
        progress, scores = self._progress, {}
        self._timeline.enter("evaluation")
        if self._scorer and progress.evaluated_at != progress.step:
            scores = self._scorer.score(progress)
        seed_everything(derive_seed(self._training.seed, "pause", progress.step))
        return scores

    def _record(self, source: str, scores: dict[str, float], means: dict[str, float]) -> None:
        progress = self._progress
        self._rescue.require_confirmation()
        progress.evaluated_at, progress.pauses = progress.step, progress.pauses + 1
        if SKIPPED in means:  # over the whole run, where the other figures are the last epoch's
            self._trainee.means.sums.pop(SKIPPED, None)
            means[SKIPPED] += progress.metrics.get(SKIPPED, 0)
        progress.metrics |= means | scores
        told_already = self._scorer and self._scorer.tells_its_own
        if figures := means if told_already else means | scores:
            self._reporter.metrics(source, figures)
        if scores:
            self._hooks.call("on_eval")
            known = progress.metrics | self._logged_by_hooks()
            self._trainee.schedule.after("eval", known, "eval_loss")

    def _logged_by_hooks(self) -> dict[str, float]:
        """Return what rank 0's hooks have logged, if a setting may act on it. It is a collective.

        Each worker's hooks may log other values, and all must take the same decisions.
        """
        trainee, config = self._trainee, self._trainee.post.config
        watched = getattr(config.scheduler, "metric", None)
        if not (config.hooks and (config.early_stopping or watched)):
            return {}
        return all_gather_json(
            {name: self._progress.metrics[name] for name in trainee.logged_names}
        )[0]

    def _mind_early_stopping(self, figures: dict[str, float], complete: bool) -> None:
        """Count these new figures. `complete` says that every metric has been made by now."""
        post, progress = self._trainee.post, self._progress
        settings = post.config.early_stopping
        if not settings or not figures or self._is_over():
            return
        figures = figures | self._logged_by_hooks()
        value = figures.get(settings.metric)
        if complete and settings.metric not in progress.metrics | figures:
            report_missing_metric(post, ("early_stopping",), settings.metric, progress.metrics)
        if value is not None and is_out_of_patience(settings, value, progress):
            self._trainee.context.stop()
            count = pluralize(progress.evaluations_since_best, "evaluation")
            text = f"stopped early at step {progress.step:,}: {settings.metric} has not improved"
            self._reporter.once("warning", text=f"{text} for {count}")

    def _finish(self) -> None:
        self._rescue.disarm()  # the last checkpoint is written, and on_end may change the model
        self._timeline.begin("end")
        self._trainee.stop_loading()
        self._strategy.finish()
        if not self._progress.updated:
            raise TrainingError(
                "no step gave a gradient, so nothing was trained",
                "check that some targets are not ignored, and that the loss is not detached",
            )
        self._timeline.enter(None)
        set_training(self._trainee.learner.optimizer, False)
        if self._scorer:
            self._record("eval", self._scorer.finish(self._progress), {})
        with self._rescue.reading():  # or a halt would close the hooks' files under them
            self._hooks.call("on_end")
