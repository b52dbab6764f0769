"""Decides which gradients make up each update, and when a worker may continue.

The first ps task runs the sequencer, and the other ps tasks follow its instructions, so all shards
take the same steps.
"""

from __future__ import annotations

import math

from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.parameter_server.messages import Instruction, Request


class Sequencer:
    """A state machine that turns workers' requests into instructions. It touches no tensors."""

    def __init__(self, workers: int, settings: StrategySettings, step: int = 0) -> None:
        self.step = step
        self._is_async, self._max_staleness = settings.is_async, settings.max_staleness
        # A run may have shrunk to fewer workers than it has backups.
        self._gradients_needed = max(1, workers - settings.backup_workers)
        self._present = set(range(workers))
        self._steps_taken = dict.fromkeys(range(workers), 0)
        self._until = math.inf
        self._sync_point_requested = False
        self._first_has_joined = False
        self._joining: list[int] = []
        self._computing: set[int] = set()
        self._pushed: dict[int, bool] = {}
        """The workers that have pushed for the next sync update, and whether the push is empty."""
        self._awaiting_reply: dict[int, bool] = {}
        """The workers that wait for permission to step, and whether their gradient was applied."""
        self._at_barrier: dict[int, bool] = {}
        """The workers at the barrier, and whether their data has run out."""

    @property
    def is_finished(self) -> bool:
        return not self._present

    def on_request(self, request: Request) -> list[Instruction]:
        worker = request.worker
        if request.kind == "join":
            return self._join(worker)
        if request.kind == "pull":
            return [Instruction("reply", [worker])]
        if request.kind == "replace" or request.kind == "train_state":
            return [Instruction(request.kind, [worker]), Instruction("reply", [worker])]
        self._computing.discard(worker)
        self._sync_point_requested |= request.wants_sync_point
        instructions = []
        if request.kind == "begin":
            self._until, self._awaiting_reply[worker] = request.until, False
        elif request.kind == "push":
            instructions = self._push(request)
        elif request.kind == "barrier":
            self._at_barrier[worker] = request.empty
            if request.wants_sync_point:
                self._until = self.step  # The step that has begun would lack this worker's batch.
        else:
            self._present.remove(worker)
            instructions = [Instruction("reply", [worker])]
        return [
            *instructions,
            *self._sync_update(),
            *self._release_workers(),
            *self._release_barrier(),
        ]

    @property
    def _active(self) -> set[int]:
        return self._present - self._at_barrier.keys()

    def _join(self, worker: int) -> list[Instruction]:
        """Answer no worker until the first has joined, because all start from its weights."""
        self._joining.append(worker)
        self._first_has_joined |= worker == 0
        if not self._first_has_joined:
            return []
        joined, self._joining = self._joining, []
        first = [Instruction("replace", [0])] if worker == 0 else []
        return [*first, *(Instruction("reply", [each]) for each in joined)]

    def _push(self, request: Request) -> list[Instruction]:
        worker = request.worker
        if self._is_async:
            return [self._apply([worker])]
        if request.step == self.step:
            self._pushed[worker] = request.empty
        else:  # The gradient is stale, and is dropped.
            self._awaiting_reply[worker] = False
        return []

    def _sync_update(self) -> list[Instruction]:
        """In sync mode, make an update once enough workers, or all active ones, have pushed."""
        pushed = self._pushed
        if self.step >= self._until:
            self._awaiting_reply |= dict.fromkeys(pushed, False)
            pushed.clear()
        with_examples = sum(not empty for empty in pushed.values())
        if not pushed or (with_examples < self._gradients_needed and pushed.keys() < self._active):
            return []
        self._pushed = {}
        return [self._apply(sorted(pushed))]

    def _apply(self, workers: list[int]) -> Instruction:
        self.step += 1
        for worker in workers:
            self._steps_taken[worker] += 1
            self._awaiting_reply[worker] = True
        return Instruction("apply", workers)

    def _release_workers(self) -> list[Instruction]:
        """Reply to each waiting worker that can now take a step, or must go to the barrier."""
        instructions = []
        for worker, applied in list(self._awaiting_reply.items()):
            may_step = self.step < self._until and not self._sync_point_requested
            if may_step and self._is_async and self._must_wait(worker):
                continue
            del self._awaiting_reply[worker]
            if may_step:
                self._computing.add(worker)
            instructions.append(Instruction("reply", [worker], may_step, applied))
        return instructions

    def _must_wait(self, worker: int) -> bool:
        """Return whether another step would pass the sync point or exceed `max_staleness`."""
        if self.step + len(self._computing) >= self._until:
            return True
        bound = self._max_staleness
        slowest = min(self._steps_taken[each] for each in self._active)
        return bound is not None and self._steps_taken[worker] - slowest > bound

    def _release_barrier(self) -> list[Instruction]:
        if self._active or not self._at_barrier:
            return []
        out_of_data, self._at_barrier, self._sync_point_requested = self._at_barrier, {}, False
        is_complete = all(out_of_data.values())
        if any(out_of_data.values()):
            self._steps_taken = dict.fromkeys(self._steps_taken, 0)
        return [
            Instruction("reply", [worker], epoch_is_complete=is_complete)
            for worker in sorted(out_of_data)
        ]
