"""The one queue: a free replica takes what waits there, with no timer."""

from __future__ import annotations

import asyncio
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable

from dlctl.errors import DlctlError, InferenceError, QueueFullError, UnavailableError
from dlctl.serving.faults import CudaContextError
from dlctl.serving.replicas.base import Replica, ReplicaLost
from dlctl.serving.separability import Separability
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import Answer, Tensors, joined, kind_of, rows_of

ATTEMPTS = 3
"""A request that has been on so many replicas as they were lost is taken for the cause."""
_MOST_PASSED_OVER = 256
_QUICK_SECONDS = 0.05


class _Job:
    """A request, or a piece of one that has more rows than a batch may."""

    __slots__ = ("answer", "counts", "inputs", "kind", "losses", "most_mates", "rows")

    def __init__(self, inputs: Tensors, answer: asyncio.Future[Answer], counts: bool) -> None:
        self.inputs, self.answer, self.counts = inputs, answer, counts
        self.rows, self.kind = next(iter(inputs.values())).shape[0], kind_of(inputs)
        self.most_mates, self.losses = sys.maxsize, 0


class Batcher:
    """It lives in one event loop."""

    def __init__(self, settings: InferenceSettings) -> None:
        self._merges = settings.inference_mode == "batched"
        self._separability = Separability()
        self.waiting = 0
        """Requests in the queue."""
        self.on_batch: Callable[[int], None] = lambda rows: None
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._queue: deque[_Job] = deque()
        self._turns: deque[Replica] = deque()
        """The longest-free first, or under round-robin the next in turn."""
        self._held: Counter[Replica] = Counter()
        self._running: dict[asyncio.Task[None], list[_Job]] = {}
        self._is_due = self._is_closed = False
        self._failure: DlctlError | None = None

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replica in self._turns if not replica.ended.done()]

    def add(self, replica: Replica) -> None:
        self._turns.append(replica)
        replica.ended.add_done_callback(lambda _: self._remove(replica))
        self._dispatch()

    def retire(self, replica: Replica) -> None:
        """It ends once it has answered its batch."""
        self._remove(replica)
        if replica not in self._held:
            replica.close()

    def check_room(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure.message, *self._failure.hints)
        if self._is_closed:
            raise UnavailableError("it is shutting down")
        if self.waiting >= self._settings.queue_limit:
            self._requeue([], [job for job in self._queue if not job.answer.done()])
        if self.waiting >= self._settings.queue_limit:
            hint = "try again later, or raise the queue limit or the count of workers"
            raise QueueFullError(f"the queue is full: {self.waiting} requests are waiting", hint)

    def submit(self, inputs: Tensors) -> asyncio.Future[Answer]:
        """Cancelling the result drops the work, unless a replica has it already."""
        self.check_room()
        rows, limit = next(iter(inputs.values())).shape[0], self._settings.batch_limit
        if rows <= limit:
            return self._enqueue(inputs, counts=True)
        # Not all of one size, or their answers would not show that they can be joined.
        cuts = sorted({*range(0, rows, limit), rows - (rows % limit == 0), rows})
        pieces = [rows_of(inputs, start, stop) for start, stop in itertools.pairwise(cuts)]
        answers = [self._enqueue(piece, counts=piece is pieces[-1]) for piece in pieces]
        whole = self._loop.create_task(self._put_together(pieces, answers))
        whole.add_done_callback(lambda _: _drop(answers))
        return whole

    def refuse_waiting(self, problem: str, *hints: str) -> None:
        for job in self._queue:
            _fail(job, UnavailableError(problem, *hints))
        self._requeue([], [])

    def fail(self, error: DlctlError) -> None:
        """End all replicas, and refuse every request from now on with this reason."""
        self._failure = error
        for replica in [*self._turns, *self._held]:
            replica.close(may_blame_batch=False)
        self._dispatch()

    async def close(self, seconds: float) -> None:
        """What is under way gets so long. Every request then has an answer or an error."""
        self._is_closed, deadline = True, self._loop.time() + seconds
        while (self._queue or self._running) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        for task, batch in self._running.items():
            task.cancel()
            self._queue += batch
        self.refuse_waiting("it was shut down before this request's turn")

    def _enqueue(self, inputs: Tensors, counts: bool) -> asyncio.Future[Answer]:
        job = _Job(inputs, self._loop.create_future(), counts)
        self._queue.append(job)
        self.waiting += counts
        if not self._is_due:  # so that all which came in this turn of the loop go together
            self._is_due = True
            self._loop.call_soon(self._dispatch)
        return job.answer

    def _requeue(self, first: list[_Job], rest: list[_Job] | None = None) -> None:
        self._queue = deque([*first, *(self._queue if rest is None else rest)])
        self.waiting = sum(job.counts for job in self._queue)

    def _remove(self, replica: Replica) -> None:
        if replica in self._turns:
            self._turns.remove(replica)
            self._dispatch()

    def _dispatch(self) -> None:
        self._is_due = False
        if self._failure:
            self.refuse_waiting(self._failure.message, *self._failure.hints)
        while self._queue and (replica := self._next_replica()) and (batch := self._take()):
            self._turns.remove(replica)
            self._turns.append(replica)
            self._held[replica] += 1
            task = self._loop.create_task(self._run(replica, batch))
            self._running[task] = batch
            task.add_done_callback(self._running.pop)

    def _next_replica(self) -> Replica | None:
        """A quick one gets a full batch ahead, or it would idle for a tenth of its time."""
        in_turn = self.replicas[: 1 if self._settings.load_balance == "round-robin" else None]
        for replica in in_turn:
            if replica not in self._held:
                return replica
        for replica in in_turn if self._merges else ():
            if self._held[replica] == 1 and replica.last_seconds < _QUICK_SECONDS:
                limit = self._settings.batch_limit
                rows = sum([job.rows for job in itertools.islice(self._queue, limit)])
                return replica if rows >= limit else None
        return None

    def _take(self) -> list[_Job]:
        """The oldest job, and those of its shape that fit beside it."""
        batch: list[_Job] = []
        passed: list[_Job] = []
        room, most_mates = self._settings.batch_limit, sys.maxsize if self._merges else 0
        while self._queue and room and len(batch) <= most_mates and len(passed) < _MOST_PASSED_OVER:
            job = self._queue.popleft()
            if not job.answer.done():
                is_alike = not batch or job.kind == batch[0].kind
                if not is_alike or job.rows > room or len(batch) > job.most_mates:
                    passed.append(job)
                    continue
                batch.append(job)
                room, most_mates = room - job.rows, min(most_mates, job.most_mates)
                if job is batch[0] and not self._separability.is_likely(job.kind):
                    most_mates = 0
            self.waiting -= job.counts
        self._queue.extendleft(reversed(passed))
        return batch

    async def _run(self, replica: Replica, batch: list[_Job]) -> None:
        rows, answer = sum([job.rows for job in batch]), None
        try:
            answer = await replica.run(joined([job.inputs for job in batch]))
            self.on_batch(rows)
        except ReplicaLost as loss:
            self._after_loss(batch, loss)
        except DlctlError as error:
            if not batch[1:]:
                _fail(batch[0], error)
            elif isinstance(error, CudaContextError):
                self._try_again(batch, 0)  # each alone, as each halving would cost a replica
            else:
                self._try_again(batch, (len(batch) - 1) // 2)  # halving finds the one that raised
        if answer and not self._separability.note(batch[0].kind, rows, answer) and batch[1:]:
            answer = None  # no request's share of it can be told
            self._try_again(batch, 0)
        self._release(replica)
        self._dispatch()  # first, so that the replica works while the answers go out
        start = 0
        for job in batch if answer else ():
            if answer and not job.answer.done():
                job.answer.set_result(answer.rows(start, start + job.rows) if batch[1:] else answer)
            start += job.rows

    def _release(self, replica: Replica) -> None:
        self._held[replica] -= 1
        if self._held[replica]:
            return
        del self._held[replica]
        if replica not in self._turns:
            replica.close()
        elif self._settings.load_balance == "fifo":
            self._turns.remove(replica)
            self._turns.append(replica)

    def _after_loss(self, batch: list[_Job], loss: ReplicaLost) -> None:
        if not loss.had_begun:
            self._requeue(batch)
            return
        for job in batch:
            job.losses += 1
            if job.losses == ATTEMPTS:
                problem = f"this request was tried on {ATTEMPTS} replicas, and each was lost"
                _fail(job, InferenceError(problem, f"the last {loss}"))
        self._try_again(batch, 0)

    def _try_again(self, batch: list[_Job], most_mates: int) -> None:
        for job in batch:
            job.most_mates = most_mates
        self._requeue([job for job in batch if not job.answer.done()])

    async def _put_together(
        self, pieces: list[Tensors], answers: list[asyncio.Future[Answer]]
    ) -> Answer:
        parts = await asyncio.gather(*answers)
        while (newest := max(p.version for p in parts)) != min(p.version for p in parts):
            for number, part in enumerate(parts):  # an update came between its pieces
                if part.version != newest:
                    answers[number] = self._enqueue(pieces[number], counts=False)
            parts = await asyncio.gather(*answers)
        counts = (next(iter(piece.values())).shape[0] for piece in pieces)
        if not all(map(Answer.has_rows, parts, counts)) or any(
            kind_of(part.outputs) != kind_of(parts[0].outputs) for part in parts
        ):
            limit = self._settings.batch_limit
            problem = f"the request was split at {limit} rows, and its outputs cannot be joined"
            raise InferenceError(problem, f"send {limit} rows at most, or raise the batch limit")
        return Answer(joined([part.outputs for part in parts]), parts[0].form, newest)


def _fail(job: _Job, error: DlctlError) -> None:
    if not job.answer.done():
        job.answer.set_exception(error)


def _drop(answers: list[asyncio.Future[Answer]]) -> None:
    for answer in answers:
        answer.cancel()
