"""Decides which gradients make each update, and when a worker may go on. It moves no tensor.

The first ps task runs it, and the others follow its orders, so all shards take the same steps.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from dlctl.spec.run.strategy import StrategySettings

Kind = Literal["join", "begin", "push", "pull", "replace", "note", "rest", "leave"]


class Request(NamedTuple):
    """A worker has one request open at most."""

    worker: int
    kind: Kind
    step: int = 0
    """Of the weights that a pushed gradient was computed on."""
    until: float = math.inf
    """The step that a worker who begins will pause at."""
    empty: bool = False
    """A push with no examples, or a rest because the worker's data is through."""
    pause: bool = False
    """All workers are to come to rest."""


class Order(NamedTuple):
    action: Literal["apply", "replace", "note", "save", "reply"]
    workers: list[int]
    go: bool = False
    """The worker may take another step."""
    applied: bool = False
    through: bool = False
    """All workers rest because their data is through."""


class Sequencer:
    def __init__(self, workers: int, settings: StrategySettings, step: int = 0) -> None:
        self.step = step
        self._settings = settings
        self._needed = max(1, workers - settings.backup_workers)  # a run may have shrunk
        self._present = set(range(workers))
        self._resting: dict[int, bool] = {}
        self._steps_taken = dict.fromkeys(range(workers), 0)
        self._until = math.inf
        self._pausing = False
        self._first_has_joined = False
        self._joining: list[int] = []
        self._gathered: dict[int, bool] = {}
        self._computing: set[int] = set()
        self._asking: dict[int, bool] = {}
        """Workers that wait for leave to go on, and whether their gradient was applied."""

    @property
    def is_over(self) -> bool:
        return not self._present

    def on_request(self, request: Request) -> list[Order]:
        worker = request.worker
        if request.kind == "join":
            return self._join(worker)
        if request.kind == "pull":
            return [Order("reply", [worker])]
        if request.kind == "replace" or request.kind == "note":
            return [Order(request.kind, [worker]), Order("reply", [worker])]
        self._computing.discard(worker)
        self._pausing |= request.pause
        orders = []
        if request.kind == "begin":
            self._until, self._asking[worker] = request.until, False
        elif request.kind == "push":
            orders = self._push(request)
        elif request.kind == "rest":
            self._resting[worker] = request.empty
            if request.pause:
                self._until = self.step  # its batch is missing from the step that has begun
        else:
            self._present.remove(worker)
            orders = [Order("reply", [worker])]
        return [*orders, *self._sync_update(), *self._let_go(), *self._meet()]

    @property
    def _active(self) -> set[int]:
        return self._present - self._resting.keys()

    def _join(self, worker: int) -> list[Order]:
        """All start from the first worker's weights."""
        self._joining.append(worker)
        self._first_has_joined |= worker == 0
        if not self._first_has_joined:
            return []
        joined, self._joining = self._joining, []
        first = [Order("replace", [0])] if worker == 0 else []
        return [*first, *(Order("reply", [each]) for each in joined)]

    def _push(self, request: Request) -> list[Order]:
        worker = request.worker
        if self._settings.mode == "async":
            return [self._apply([worker])]
        if request.step == self.step:
            self._gathered[worker] = request.empty
        else:
            self._asking[worker] = False
        return []

    def _sync_update(self) -> list[Order]:
        gathered = self._gathered
        if self.step >= self._until:
            self._asking |= dict.fromkeys(gathered, False)
            gathered.clear()
        with_examples = sum(not empty for empty in gathered.values())
        if not gathered or (with_examples < self._needed and gathered.keys() < self._active):
            return []
        self._gathered = {}
        return [self._apply(sorted(gathered))]

    def _apply(self, workers: list[int]) -> Order:
        self.step += 1
        for worker in workers:
            self._steps_taken[worker] += 1
            self._asking[worker] = True
        return Order("apply", workers)

    def _let_go(self) -> list[Order]:
        orders = []
        for worker, applied in list(self._asking.items()):
            go = self.step < self._until and not self._pausing
            if go and self._settings.mode == "async" and self._must_wait(worker):
                continue
            del self._asking[worker]
            if go:
                self._computing.add(worker)
            orders.append(Order("reply", [worker], go, applied))
        return orders

    def _must_wait(self, worker: int) -> bool:
        if self.step + len(self._computing) >= self._until:
            return True
        bound = self._settings.max_staleness
        slowest = min(self._steps_taken[each] for each in self._active)
        return bound is not None and self._steps_taken[worker] - slowest > bound

    def _meet(self) -> list[Order]:
        if self._active or not self._resting:
            return []
        resting, self._resting, self._pausing = self._resting, {}, False
        through = all(resting.values())
        if any(resting.values()):
            self._steps_taken = dict.fromkeys(self._steps_taken, 0)
        return [Order("reply", [worker], through=through) for worker in sorted(resting)]
