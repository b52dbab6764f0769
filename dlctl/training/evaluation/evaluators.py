"""The two ways for workers to get scores: evaluate the model, or send it to an evaluator task."""

from __future__ import annotations

import threading
from typing import Protocol

from torch import Tensor, nn

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.frozen_weights import Checksums, FrozenWeights
from dlctl.model.packing import pack, unpack
from dlctl.model.tensors import ModelTensors
from dlctl.training.evaluation.evaluate import Evaluation
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime

SNAPSHOT_CHANNEL = "snapshots"


class Evaluator(Protocol):
    """The trainer's source of scores. Both methods are collectives that return any new scores."""

    is_remote: bool
    """Whether another task computes the scores. That task also reports them to the launcher."""

    def evaluate(self, progress: Progress) -> dict[str, float]: ...

    def finish(self, progress: Progress) -> dict[str, float]: ...


class InlineEvaluator:
    """The evaluator of a run with no evaluator task. The workers pause and evaluate together."""

    is_remote = False

    def __init__(self, runtime: TaskRuntime, evaluation: Evaluation) -> None:
        self._runtime, self._evaluation = runtime, evaluation

    def evaluate(self, progress: Progress) -> dict[str, float]:
        self._runtime.reporter.set_activity("evaluating")
        return self._evaluation.run()

    def finish(self, progress: Progress) -> dict[str, float]:
        return {}


class RemoteEvaluator:
    """A client of the evaluator task. The first worker sends it snapshots, and training continues.

    While the evaluator is busy, a newer snapshot replaces the one that is waiting.
    """

    is_remote = True

    def __init__(self, runtime: TaskRuntime, model: nn.Module, frozen: FrozenWeights) -> None:
        self._runtime, self._tensors, self._frozen = runtime, ModelTensors(model), frozen
        self._built_by_evaluator: Checksums = frozen.built if runtime.config.pretrained else {}
        self._changed = threading.Condition()
        self._pending_snapshot: Tensor | None = None
        self._scores: dict[str, float] = {}
        self._last_queued_step: int | None = None
        self._is_finishing = False
        self._error: Exception | None = None
        self._sender = threading.Thread(target=self._send_snapshots, daemon=True)
        if runtime.rank == 0:
            self._sender.start()

    def evaluate(self, progress: Progress) -> dict[str, float]:
        self._queue_snapshot(progress)
        return self._take_new_scores()

    def finish(self, progress: Progress) -> dict[str, float]:
        """Wait for the scores of the final model."""
        # A generation that resumes after the last step has not queued the final model yet.
        if self._last_queued_step != progress.step:
            self._queue_snapshot(progress)
        self._runtime.reporter.set_activity("waiting for the evaluator")
        if self._runtime.rank == 0:
            with self._changed:
                self._is_finishing = True
                self._changed.notify()
            with self._runtime.heartbeat.waiting():
                self._sender.join()
        return self._take_new_scores()

    def _queue_snapshot(self, progress: Progress) -> None:
        self._last_queued_step = progress.step
        if self._runtime.rank == 0:
            self._pending_snapshot = None  # Free it first, so that at most two copies exist.
            shared = dict(self._frozen.unchanged().items() & self._built_by_evaluator.items())
            tensors = {n: each for n, each in self._tensors.all().items() if n not in shared}
            snapshot = pack([progress.step, progress.epoch, tensors])
            with self._changed:
                self._pending_snapshot = snapshot
                self._changed.notify()

    def _take_new_scores(self) -> dict[str, float]:
        if self._error:
            raise self._error
        with self._changed:
            scores, self._scores = self._scores, {}
        return all_gather_json(scores)[0]

    def _send_snapshots(self) -> None:
        try:
            runtime = self._runtime
            [evaluator] = runtime.with_role("evaluator")
            channel = runtime.open_channel(evaluator.name, runtime.name, SNAPSHOT_CHANNEL)
            # Wait until the evaluator is ready, so that it gets the newest snapshot.
            self._built_by_evaluator = unpack(channel.receive())
            while (snapshot := self._next_snapshot()) is not None:
                channel.send(snapshot)
                del snapshot
                scores = unpack(channel.receive())
                with self._changed:
                    self._scores = scores
            channel.send(pack(None))
            channel.receive()
        except Exception as error:
            self._error = error

    def _next_snapshot(self) -> Tensor | None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending_snapshot is not None or self._is_finishing)
            snapshot, self._pending_snapshot = self._pending_snapshot, None
        return snapshot
