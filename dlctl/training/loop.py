"""The course of a run on one worker: train, and pause to evaluate, end an epoch or save."""

from __future__ import annotations

import math

from dlctl.errors import TrainingError
from dlctl.model.randomness import derive_seed, seed_everything
from dlctl.training.checkpoints.best import Best
from dlctl.training.checkpoints.checkpointer import Checkpointer
from dlctl.training.exchange import anyone
from dlctl.training.scoring import Scorer
from dlctl.training.strategies.base import Strategy
from dlctl.training.trainee import Trainee


class Loop:
    """It keeps nothing of its own, so it can go on from any state that was committed."""

    def __init__(
        self,
        trainee: Trainee,
        strategy: Strategy,
        scorer: Scorer | None,
        checkpointer: Checkpointer,
    ) -> None:
        self._trainee, self._strategy, self._scorer = trainee, strategy, scorer
        self._checkpointer, self._best = checkpointer, Best(trainee.post, trainee.learner.model)
        self._training, self._reporter = trainee.post.config.training, trainee.post.reporter
        self._progress, self._hooks = trainee.progress, trainee.hooks
        self._rescue, self._timeline = trainee.post.rescue, trainee.timeline

    def run(self) -> None:
        trainee, progress = self._trainee, self._progress
        trainee.learner.model.train()
        with self._rescue.changing():
            self._reporter.follow(progress)
        self._checkpointer.after_pause(save=False)
        while not self._is_done():
            self._reporter.doing("training")
            self._timeline.begin("step")
            trainee.context.epoch = progress.epoch
            through = not self._is_over() and self._strategy.train(self._next_pause())
            self._timeline.enter("waiting")
            stop, leave = anyone(trainee.context.stop_wanted, self._rescue.pause_wanted)
            self._note_stop(stop)
            if leave:
                self._checkpointer.after_pause(save=True)
                self._rescue.leave(0)
            if through or self._is_over():
                self._sum_up(through)
            elif self._evaluation_is_due():
                self._evaluate()
            self._timeline.enter("waiting")
            stop, due = anyone(
                trainee.context.stop_wanted, trainee.checkpoint_is_due(progress.step)
            )
            self._rescue.confirm()
            self._note_stop(stop)
            self._checkpointer.after_pause(save=due or self._is_done())
        self._finish()

    def _note_stop(self, wanted: bool) -> None:
        if wanted:
            with self._rescue.changing():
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

    def _evaluate(self) -> None:
        self._timeline.begin("evaluation")
        scores = self._scores()
        with self._rescue.changing():
            self._record("eval", scores, {})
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
        scores = self._scores()
        with self._rescue.changing():
            self._record("epoch", scores, means)
            progress.summed_up_at = progress.step
            if whole:
                # An evaluator's score counts once, or its delay would look like a plateau.
                known = scores if self._scorer and self._scorer.tells_its_own else progress.metrics
                trainee.schedule.after_epoch(known.get("eval_loss" if self._scorer else "loss"))
                self._hooks.call("on_epoch")
                trainee.begin_epoch(progress.epoch + 1)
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
        progress.metrics |= means | scores
        told_already = self._scorer and self._scorer.tells_its_own
        if figures := means if told_already else means | scores:
            self._reporter.metrics(source, figures)
        if scores:
            self._hooks.call("on_eval")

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
        if self._scorer:
            self._record("eval", self._scorer.finish(self._progress), {})
        with self._rescue.reading():  # or a halt would close the hooks' files under them
            self._hooks.call("on_end")
