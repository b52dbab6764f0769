"""How workers get the model scored: by themselves, or by an evaluator while they train on."""

from __future__ import annotations

import threading
from typing import Protocol

from torch import Tensor, nn

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.packing import pack, unpack
from dlctl.model.tensors import ModelTensors
from dlctl.training.evaluation.evaluate import Evaluation
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime

SNAPSHOTS = "snapshots"


class Scorer(Protocol):
    """Both methods are collectives, and give every worker the scores that are new."""

    tells_its_own: bool

    def score(self, progress: Progress) -> dict[str, float]: ...

    def finish(self, progress: Progress) -> dict[str, float]: ...


class OnWorkers:
    tells_its_own = False

    def __init__(self, post: TaskRuntime, evaluation: Evaluation) -> None:
        self._post, self._evaluation = post, evaluation

    def score(self, progress: Progress) -> dict[str, float]:
        self._post.reporter.doing("evaluating")
        return self._evaluation.run()

    def finish(self, progress: Progress) -> dict[str, float]:
        return {}


class OnEvaluator:
    """The first worker sends snapshots. One that has to wait gives way to a newer one."""

    tells_its_own = True

    def __init__(self, post: TaskRuntime, model: nn.Module) -> None:
        self._post, self._tensors = post, ModelTensors(model)
        self._changed = threading.Condition()
        self._waiting: Tensor | None = None
        self._scores: dict[str, float] = {}
        self._offered: int | None = None
        self._ending = False
        self._error: Exception | None = None
        self._sender = threading.Thread(target=self._send, daemon=True)
        if post.rank == 0:
            self._sender.start()

    def score(self, progress: Progress) -> dict[str, float]:
        self._offer(progress)
        return self._new_scores()

    def finish(self, progress: Progress) -> dict[str, float]:
        if self._offered != progress.step:  # the generation before did that, and was cut short
            self._offer(progress)
        self._post.reporter.doing("waiting for the evaluator")
        if self._post.rank == 0:
            with self._changed:
                self._ending = True
                self._changed.notify()
            with self._post.pulse.waiting():
                self._sender.join()
        return self._new_scores()

    def _offer(self, progress: Progress) -> None:
        self._offered = progress.step
        if self._post.rank == 0:
            self._waiting = None  # so that no third copy is held
            snapshot = pack([progress.step, progress.epoch, self._tensors.all()])
            with self._changed:
                self._waiting = snapshot
                self._changed.notify()

    def _new_scores(self) -> dict[str, float]:
        if self._error:
            raise self._error
        with self._changed:
            scores, self._scores = self._scores, {}
        return all_gather_json(scores)[0]

    def _send(self) -> None:
        try:
            [evaluator] = self._post.with_role("evaluator")
            line = self._post.line(evaluator.name, self._post.name, SNAPSHOTS)
            line.receive()  # it is ready, and the snapshot that it gets will be the newest
            while (snapshot := self._next()) is not None:
                line.send(snapshot)
                del snapshot
                scores = unpack(line.receive())
                with self._changed:
                    self._scores = scores
            line.send(pack(None))
            line.receive()
        except Exception as error:
            self._error = error

    def _next(self) -> Tensor | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting is not None or self._ending)
            snapshot, self._waiting = self._waiting, None
        return snapshot
