"""The one queue: a free replica takes what waits there, with no timer."""

from __future__ import annotations

import asyncio
import itertools
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from dlctl.errors import DlctlError, InferenceError, QueueFullError, UnavailableError
from dlctl.serving.errors import CudaContextError, ReplicaLostError
from dlctl.serving.output_splitting import Separability
from dlctl.serving.replicas.base import Replica, ReplicaLost
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import ModelOutput, RawTensors, batch_key, concat_rows, slice_rows
from dlctl.spec.units import format_duration

ATTEMPTS = 3
"""A request that has been on so many replicas as they were lost is taken for the cause."""
_MOST_PASSED_OVER = 256
_QUICK_SECONDS = 0.05
_WINDOW_BATCHES = 64
"""A large request has at most this many batches in the queue at a time."""
_SHUT_DOWN = "it was shut down before this request's turn"
_Window = dict[tuple[int, int], asyncio.Future[ModelOutput]]
"""The queued pieces of a large request, by their ranges of rows."""


class BatchReport(NamedTuple):
    """The size and times of a batch that was answered."""

    rows: int
    seconds: float
    parts: int
    """The requests that had rows in it."""
    requests: int
    """Those of them that left the queue with it. A split request does so once for each window."""
    queue_seconds: float
    """How long those had waited, in sum."""


class _Terms(NamedTuple):
    """The most rows in a batch, and the most replicas to lose, for one request."""

    batch_limit: int
    attempts: int


class _Job:
    """A request, or a piece of one that has more rows than a batch may."""

    __slots__ = (
        "answer",
        "counts",
        "inputs",
        "kind",
        "losses",
        "most_mates",
        "rows",
        "since",
        "terms",
        "timer",
    )

    def __init__(
        self, inputs: RawTensors, answer: asyncio.Future[ModelOutput], counts: bool, terms: _Terms
    ) -> None:
        self.inputs, self.answer, self.counts, self.terms = inputs, answer, counts, terms
        self.rows, self.kind = _rows_in(inputs), batch_key(inputs)
        self.most_mates, self.losses = sys.maxsize, 0
        self.since = time.perf_counter()
        self.timer: asyncio.TimerHandle | None = None


class Batcher:
    """It lives in one event loop."""

    def __init__(self, settings: InferenceSettings) -> None:
        self._merges = settings.inference_mode == "batched"
        self._separability = Separability()
        self.queue_length = 0
        """Requests in the queue."""
        self.on_batch: Callable[[BatchReport], None] = lambda report: None
        self.refusal: DlctlError | None = None
        """Why new requests are refused, if they are."""
        self.may_split = True
        """False if the model's outputs are known not to go by rows."""
        self._terms = _Terms(settings.batch_limit, ATTEMPTS)
        self._split: set[asyncio.Task[ModelOutput]] = set()
        self._drains = 0
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._queue: deque[_Job] = deque()
        self._turns: deque[Replica] = deque()
        """The longest-free first, or under round-robin the next in turn."""
        self._held: Counter[Replica] = Counter()
        self._running: dict[asyncio.Task[None], list[_Job]] = {}
        self._is_due = False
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

    def check_capacity(self) -> None:
        if reason := self._failure or self.refusal:
            raise UnavailableError(reason.message, *reason.hints)
        if self.queue_length >= self._settings.queue_limit:
            self._drop_finished()
        if self.queue_length >= self._settings.queue_limit:
            hint = "try again later, or raise the queue limit or the count of workers"
            raise QueueFullError(
                f"the queue is full: {self.queue_length} requests are waiting", hint
            )

    def submit(self, inputs: RawTensors, stretch: float = 1) -> asyncio.Future[ModelOutput]:
        """Queue a request. Cancelling the result drops the work, unless a replica has it already.

        `stretch` is how many times longer its rows are than those that memory was checked for.
        """
        self.check_capacity()
        rows, terms = _rows_in(inputs), self._terms
        if stretch > 1:  # attention's memory grows with the square of the length
            terms = _Terms(max(1, int(terms.batch_limit / stretch**2)), attempts=1)
            if not self.may_split and rows <= self._terms.batch_limit:
                terms = terms._replace(batch_limit=max(terms.batch_limit, rows))
        if rows <= terms.batch_limit:
            return self._enqueue(inputs, terms, counts=True, is_timed=True)
        first = self._enqueue_window(inputs, 0, terms, is_new=True)
        whole = self._loop.create_task(self._run_in_windows(inputs, terms, first))
        self._split.add(whole)
        whole.add_done_callback(self._split.discard)
        whole.add_done_callback(lambda _: _drop(first))
        return whole

    def fail_queued(self, problem: str, *hints: str) -> None:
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
        self.refusal = UnavailableError("it is shutting down")
        await self.drain(seconds)

    async def drain(self, seconds: float) -> None:
        """Wait this long for the requests under way, and then fail the rest."""
        deadline = self._loop.time() + seconds
        while (self._queue or self._running or self._split) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        self._drains += 1
        for task, batch in self._running.items():
            task.cancel()
            self._queue += batch
        self.fail_queued(_SHUT_DOWN)

    def _enqueue(
        self, inputs: RawTensors, terms: _Terms, *, counts: bool, is_timed: bool
    ) -> asyncio.Future[ModelOutput]:
        job = _Job(inputs, self._loop.create_future(), counts, terms)
        if is_timed and (seconds := self._settings.queue_timeout):
            timer = job.timer = self._loop.call_later(seconds, self._expire, job, seconds)
            job.answer.add_done_callback(lambda _: timer.cancel())
        self._queue.append(job)
        self.queue_length += counts
        if not self._is_due:  # so that all which came in this turn of the loop go together
            self._is_due = True
            self._loop.call_soon(self._dispatch)
        return job.answer

    def _expire(self, job: _Job, seconds: float) -> None:
        problem = f"no replica was free within the queue timeout of {format_duration(seconds)}"
        _fail(job, UnavailableError(problem, "try again later, or raise the count of workers"))
        self._drop_finished()

    def _drop_finished(self) -> None:
        self._requeue([], [job for job in self._queue if not job.answer.done()])

    def _requeue(self, first: list[_Job], rest: list[_Job] | None = None) -> None:
        self._queue = deque([*first, *(self._queue if rest is None else rest)])
        self.queue_length = sum(job.counts for job in self._queue)

    def _remove(self, replica: Replica) -> None:
        if replica in self._turns:
            self._turns.remove(replica)
            self._dispatch()

    def _dispatch(self) -> None:
        self._is_due = False
        if self._failure:
            self.fail_queued(self._failure.message, *self._failure.hints)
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
            if self._held[replica] == 1 and replica.last_batch_seconds < _QUICK_SECONDS:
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
                room = room if batch else job.terms.batch_limit
                batch.append(job)
                if job.timer:
                    job.timer.cancel()
                room, most_mates = room - job.rows, min(most_mates, job.most_mates)
                if job is batch[0] and not self._separability.is_likely(job.kind):
                    most_mates = 0
            self.queue_length -= job.counts
        self._queue.extendleft(reversed(passed))
        return batch

    async def _run(self, replica: Replica, batch: list[_Job]) -> None:
        rows, answer = sum([job.rows for job in batch]), None
        began = time.perf_counter()
        try:
            answer = await replica.run(concat_rows([job.inputs for job in batch]))
            waits = [began - job.since for job in batch if job.counts]
            self.on_batch(
                BatchReport(rows, replica.last_batch_seconds, len(batch), len(waits), sum(waits))
            )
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
            if job.losses < job.terms.attempts:
                continue
            if job.losses == 1:
                _fail(job, ReplicaLostError(f"the replica that ran this request {loss}"))
            else:
                problem = f"this request was tried on {job.losses} replicas, and each was lost"
                _fail(job, ReplicaLostError(problem, f"the last {loss}"))
        self._try_again(batch, 0)

    def _try_again(self, batch: list[_Job], most_mates: int) -> None:
        for job in batch:
            job.most_mates = most_mates
        self._requeue([job for job in batch if not job.answer.done()])

    def _enqueue_window(
        self, inputs: RawTensors, start: int, terms: _Terms, *, is_new: bool = False
    ) -> _Window:
        """Queue the next batches of a large request, from row `start` on."""
        rows, limit = _rows_in(inputs), terms.batch_limit
        stop = min(rows, start + _WINDOW_BATCHES * limit)
        # Not all of one size, or their answers would not show that they can be joined.
        cuts = sorted({*range(start, stop, limit), stop - (stop % limit == 0), stop})
        return {
            (low, high): self._enqueue(
                slice_rows(inputs, low, high),
                terms,
                counts=high == stop,
                is_timed=is_new and low == start,
            )
            for low, high in itertools.pairwise(cuts)
        }

    async def _run_in_windows(
        self, inputs: RawTensors, terms: _Terms, window: _Window
    ) -> ModelOutput:
        """Run a large request one window at a time, so that others get their turns between."""
        drains, rows = self._drains, _rows_in(inputs)
        done: dict[int, ModelOutput] = {}
        starts = range(0, rows, _WINDOW_BATCHES * terms.batch_limit)
        newest, to_do = 0, deque(starts)
        while True:
            try:
                parts = await asyncio.gather(*window.values())
            except BaseException:
                _drop(window)
                raise
            if (version := max(part.version for part in parts)) > newest:
                # One version must make the whole answer, so what an older one made is redone.
                newest, done, to_do = version, {}, deque(starts)
            stale = [
                span for span, part in zip(window, parts, strict=True) if part.version < newest
            ]
            if not stale:
                start = next(iter(window))[0]
                done[start] = _join(parts, [high - low for low, high in window], terms)
                to_do.remove(start)
            if not to_do:
                counts = [min(starts.step, rows - start) for start in starts]
                return _join([done[start] for start in starts], counts, terms)
            if drains != self._drains:
                raise UnavailableError(_SHUT_DOWN)
            for span in stale:
                piece = slice_rows(inputs, *span)
                window[span] = self._enqueue(piece, terms, counts=False, is_timed=False)
            if not stale:
                window = self._enqueue_window(inputs, to_do[0], terms)


def _join(parts: list[ModelOutput], rows: list[int], terms: _Terms) -> ModelOutput:
    kinds = {batch_key(part.outputs) for part in parts}
    if len(kinds) > 1 or not all(map(ModelOutput.has_rows, parts, rows)):
        limit = terms.batch_limit
        problem = f"the request was split at {limit} rows, and its outputs cannot be joined"
        raise InferenceError(problem, f"send {limit} rows at most, or raise the batch limit")
    return ModelOutput(
        concat_rows([part.outputs for part in parts]), parts[0].form, parts[0].version
    )


def _rows_in(inputs: RawTensors) -> int:
    return next(iter(inputs.values())).shape[0]


def _fail(job: _Job, error: DlctlError) -> None:
    if not job.answer.done():
        job.answer.set_exception(error)


def _drop(window: _Window) -> None:
    for answer in window.values():
        answer.cancel()
