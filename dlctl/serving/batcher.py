"""Dynamic batching: one request queue, from which each free replica takes a batch.

A free replica takes whatever is queued. Only just after a large batch does it wait for more.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from dlctl.errors import DlctlError, QueueFullError, UnavailableError
from dlctl.serving.errors import CudaContextError, ReplicaLostError
from dlctl.serving.large_requests import LargeRequest
from dlctl.serving.output_splitting import SplitTracker
from dlctl.serving.replicas.base import Replica, ReplicaLost
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import (
    ModelOutput,
    RawTensors,
    batch_key,
    concat_rows,
    count_rows,
)
from dlctl.spec.units import format_duration

MAX_ATTEMPTS = 3
"""A request fails once this many replicas have been lost while they were running it."""
_MAX_SKIPPED_JOBS = 256
"""The search for jobs that fit a batch stops after this many that do not fit."""
_FAST_BATCH_SECONDS = 0.05
_FILL_SHARE, _MAX_FILL_SECONDS, _TIMER_RESOLUTION_SECONDS = 0.6, 0.005, 0.001
"""After a large batch, a replica waits for as many requests, for this share of its time."""
_SHUT_DOWN = "serving was shut down before this request ran"


class BatchReport(NamedTuple):
    """The size and timing of a batch that a replica has run."""

    rows: int
    seconds: float
    jobs: int
    """The number of requests, or pieces of large requests, in the batch."""
    requests: int
    """The number of those jobs that count as requests: one for each window of a large request."""
    queue_seconds: float
    """The total time that those requests spent in the queue."""


class _RequestLimits(NamedTuple):
    """The largest batch that a request may run in, and how many replicas it may cost."""

    batch_limit: int
    max_attempts: int


class _Job:
    """An entry in the queue: a request, or a piece of a request that is larger than a batch."""

    __slots__ = (
        "counts_as_request",
        "future",
        "inputs",
        "key",
        "limits",
        "max_other_jobs",
        "queued_at",
        "replicas_lost",
        "rows",
        "timer",
    )

    def __init__(
        self,
        inputs: RawTensors,
        future: asyncio.Future[ModelOutput],
        counts_as_request: bool,
        limits: _RequestLimits,
    ) -> None:
        self.inputs, self.future, self.limits = inputs, future, limits
        self.counts_as_request = counts_as_request
        """Whether the job counts against the queue limit. Only a window's last piece does."""
        self.rows, self.key = count_rows(inputs), batch_key(inputs)
        self.max_other_jobs = sys.maxsize
        """How many other jobs may share this job's batch. A failed batch lowers it."""
        self.replicas_lost = 0
        self.queued_at = time.perf_counter()
        self.timer: asyncio.TimerHandle | None = None
        """The timer of the queue timeout."""


class Batcher:
    """Queues requests, merges them into batches, and sends the batches to replicas.

    It retries a batch that fails, so that only the request at fault gets an error. It is not
    thread-safe: call it only from the event loop in which it was made.
    """

    def __init__(self, settings: InferenceSettings) -> None:
        self.queue_length = 0
        """The number of requests in the queue."""
        self.on_batch: Callable[[BatchReport], None] = lambda report: None
        self.rejection: DlctlError | None = None
        """While this is set, new requests are rejected with it as the reason."""
        self.may_split = True
        """False if the model's outputs are known not to have one row for each input row."""
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._merges_requests = settings.inference_mode == "batched"
        self._default_limits = _RequestLimits(settings.batch_limit, MAX_ATTEMPTS)
        self._split_tracker = SplitTracker()
        self._queue: deque[_Job] = deque()
        self._rotation: deque[Replica] = deque()
        """The replicas, starting with the one that is free longest or, in round-robin, is next."""
        self._batches_in_flight: Counter[Replica] = Counter()
        self._running: dict[asyncio.Task[None], list[_Job]] = {}
        self._large_requests: set[asyncio.Task[ModelOutput]] = set()
        self._last_large_batch = 0, 0.0
        """The number of jobs in the last batch that was half full, and when it was answered."""
        self._fill_timer: asyncio.TimerHandle | None = None
        self._drain_count = 0
        self._is_dispatch_scheduled = False
        self._fatal_error: DlctlError | None = None

    @property
    def replicas(self) -> list[Replica]:
        """The live replicas that take batches."""
        return [replica for replica in self._rotation if not replica.ended.done()]

    def add(self, replica: Replica) -> None:
        """Send batches to a replica from now on, until it ends or is retired."""
        self._rotation.append(replica)
        replica.ended.add_done_callback(lambda _: self._remove(replica))
        self._dispatch()

    def retire(self, replica: Replica) -> None:
        """Send no more batches to a replica, and close it once it has answered those it has."""
        self._remove(replica)
        if replica not in self._batches_in_flight:
            replica.close()

    def check_capacity(self) -> None:
        """Raise UnavailableError if a new request would be rejected now."""
        if reason := self._fatal_error or self.rejection:
            raise UnavailableError(reason.message, *reason.hints)
        if self.queue_length >= self._settings.queue_limit:
            self._drop_finished_jobs()
        if self.queue_length >= self._settings.queue_limit:
            hint = "try again later, or raise the queue limit or the count of workers"
            raise QueueFullError(
                f"the queue is full: {self.queue_length} requests are waiting", hint
            )

    def submit(self, inputs: RawTensors, length_ratio: float = 1) -> asyncio.Future[ModelOutput]:
        """Queue a request. Cancelling the future drops the work, unless a replica already has it.

        `length_ratio` is the length of the request's rows over the length that the memory check
        assumed.
        """
        self.check_capacity()
        rows, limits = count_rows(inputs), self._default_limits
        if length_ratio > 1:  # attention's memory grows with the square of the length
            batch_limit = max(1, int(limits.batch_limit / length_ratio**2))
            if not self.may_split and rows <= limits.batch_limit:
                batch_limit = max(batch_limit, rows)
            limits = _RequestLimits(batch_limit, max_attempts=1)
        if rows <= limits.batch_limit:
            return self._enqueue(inputs, limits, counts_as_request=True, has_timeout=True)
        drain_count = self._drain_count

        def enqueue_piece(
            piece: RawTensors, *, counts_as_request: bool, has_timeout: bool
        ) -> asyncio.Future[ModelOutput]:
            if drain_count != self._drain_count:
                raise UnavailableError(_SHUT_DOWN)
            return self._enqueue(
                piece, limits, counts_as_request=counts_as_request, has_timeout=has_timeout
            )

        task = LargeRequest(inputs, limits.batch_limit, enqueue_piece).start()
        self._large_requests.add(task)
        task.add_done_callback(self._large_requests.discard)
        return task

    def fail_queued(self, problem: str, *hints: str) -> None:
        """Fail every queued request with an UnavailableError."""
        for job in self._queue:
            _fail_job(job, UnavailableError(problem, *hints))
        self._replace_queue([])

    def fail(self, error: DlctlError) -> None:
        """Close all replicas, and reject every request from now on with this reason."""
        self._fatal_error = error
        for replica in [*self._rotation, *self._batches_in_flight]:
            replica.close(may_blame_batch=False)
        self._dispatch()

    async def close(self, seconds: float) -> None:
        """Reject new requests, and drain. Afterwards every request has a result or an error."""
        self.rejection = UnavailableError("serving is shutting down")
        await self.drain(seconds)

    async def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for the accepted requests, and then fail those that are left."""
        deadline = self._loop.time() + seconds
        while (
            self._queue or self._running or self._large_requests
        ) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        self._drain_count += 1
        for task, batch in self._running.items():
            task.cancel()
            self._queue += batch
        self.fail_queued(_SHUT_DOWN)

    # The queue

    def _enqueue(
        self,
        inputs: RawTensors,
        limits: _RequestLimits,
        *,
        counts_as_request: bool,
        has_timeout: bool,
    ) -> asyncio.Future[ModelOutput]:
        job = _Job(inputs, self._loop.create_future(), counts_as_request, limits)
        if has_timeout and (seconds := self._settings.queue_timeout):
            timer = job.timer = self._loop.call_later(seconds, self._expire, job, seconds)
            job.future.add_done_callback(lambda _: timer.cancel())
        self._queue.append(job)
        self.queue_length += counts_as_request
        # Dispatch later, so that all requests of this event loop iteration can share a batch.
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            self._loop.call_soon(self._dispatch)
        return job.future

    def _expire(self, job: _Job, seconds: float) -> None:
        problem = f"no replica was free within the queue timeout of {format_duration(seconds)}"
        _fail_job(job, UnavailableError(problem, "try again later, or raise the count of workers"))
        self._drop_finished_jobs()

    def _drop_finished_jobs(self) -> None:
        self._replace_queue([job for job in self._queue if not job.future.done()])

    def _replace_queue(self, jobs: list[_Job]) -> None:
        self._queue = deque(jobs)
        self.queue_length = sum(job.counts_as_request for job in jobs)

    # Dispatching batches to replicas

    def _remove(self, replica: Replica) -> None:
        if replica in self._rotation:
            self._rotation.remove(replica)
            self._dispatch()

    def _dispatch(self) -> None:
        self._is_dispatch_scheduled = False
        if self._fatal_error:
            self.fail_queued(self._fatal_error.message, *self._fatal_error.hints)
        while self._queue and (replica := self._next_replica()):
            if self._waits_to_fill(replica) or not (batch := self._take_batch()):
                break
            self._rotation.remove(replica)
            self._rotation.append(replica)
            self._batches_in_flight[replica] += 1
            task = self._loop.create_task(self._run_batch(replica, batch))
            self._running[task] = batch
            task.add_done_callback(self._running.pop)

    def _next_replica(self) -> Replica | None:
        """Return the replica that gets the next batch, or None if the batch must wait."""
        candidates = self.replicas[: 1 if self._settings.load_balance == "round-robin" else None]
        for replica in candidates:
            if replica not in self._batches_in_flight:
                return replica
        # A fast replica gets one full batch in advance, or it would idle for a tenth of its time.
        for replica in candidates if self._merges_requests else ():
            is_fast = replica.last_batch_seconds < _FAST_BATCH_SECONDS
            if is_fast and self._batches_in_flight[replica] == 1:
                limit = self._settings.batch_limit
                rows = sum([job.rows for job in itertools.islice(self._queue, limit)])
                return replica if rows >= limit else None
        return None

    def _waits_to_fill(self, replica: Replica) -> bool:
        """Return whether to wait for more requests, and if so dispatch again in time.

        The clients of a batch come back one by one. A small batch can take half as long as a full
        one, so a replica that started on the first few would keep the others waiting.
        """
        jobs, ended_at = self._last_large_batch
        seconds = min(_FILL_SHARE * replica.last_batch_seconds, _MAX_FILL_SECONDS)
        left = ended_at + seconds - time.perf_counter()
        if len(self._queue) >= jobs or len(self._rotation) == 1 or left < _TIMER_RESOLUTION_SECONDS:
            return False
        if not self._fill_timer:
            self._fill_timer = self._loop.call_later(left, self._stop_filling)
        return True

    def _stop_filling(self) -> None:
        self._fill_timer = None
        self._dispatch()

    def _take_batch(self) -> list[_Job]:
        """Dequeue the oldest job, and the later jobs of the same shape that fit in its batch."""
        batch: list[_Job] = []
        skipped: list[_Job] = []
        free_rows = self._settings.batch_limit
        max_other_jobs = sys.maxsize if self._merges_requests else 0
        while (
            self._queue
            and free_rows
            and len(batch) <= max_other_jobs
            and len(skipped) < _MAX_SKIPPED_JOBS
        ):
            job = self._queue.popleft()
            if not job.future.done():
                has_same_shape = not batch or job.key == batch[0].key
                if not has_same_shape or job.rows > free_rows or len(batch) > job.max_other_jobs:
                    skipped.append(job)
                    continue
                if not batch:
                    free_rows = job.limits.batch_limit
                    if not self._split_tracker.is_likely_splittable(job.key):
                        max_other_jobs = 0
                batch.append(job)
                if job.timer:
                    job.timer.cancel()
                free_rows -= job.rows
                max_other_jobs = min(max_other_jobs, job.max_other_jobs)
            self.queue_length -= job.counts_as_request
        self._queue.extendleft(reversed(skipped))
        return batch

    async def _run_batch(self, replica: Replica, batch: list[_Job]) -> None:
        rows, is_merged, output = sum([job.rows for job in batch]), len(batch) > 1, None
        started_at = time.perf_counter()
        try:
            output = await replica.run(concat_rows([job.inputs for job in batch]))
            waits = [started_at - job.queued_at for job in batch if job.counts_as_request]
            self.on_batch(
                BatchReport(rows, replica.last_batch_seconds, len(batch), len(waits), sum(waits))
            )
        except ReplicaLost as loss:
            self._on_replica_lost(batch, loss)
        except DlctlError as error:
            if not is_merged:
                _fail_job(batch[0], error)
            elif isinstance(error, CudaContextError):
                self._retry(batch, max_other_jobs=0)  # a bisection would cost a replica a step
            else:
                self._retry(batch, max_other_jobs=(len(batch) - 1) // 2)  # bisect to the bad one
        if output and not self._split_tracker.record(batch[0].key, rows, output) and is_merged:
            output = None  # there is no way to tell which part belongs to which request
            self._retry(batch, max_other_jobs=0)
        if output and is_merged and 2 * rows >= self._settings.batch_limit:
            self._last_large_batch = len(batch), time.perf_counter()
        self._on_batch_done(replica)
        self._dispatch()  # first, so that the replica works while the responses go out
        if output is None:
            return
        start = 0
        for job in batch:
            if not job.future.done():
                job.future.set_result(output.rows(start, start + job.rows) if is_merged else output)
            start += job.rows

    def _on_batch_done(self, replica: Replica) -> None:
        self._batches_in_flight[replica] -= 1
        if self._batches_in_flight[replica]:
            return
        del self._batches_in_flight[replica]
        if replica not in self._rotation:  # it was retired
            replica.close()
        elif self._settings.load_balance == "fifo":
            self._rotation.remove(replica)
            self._rotation.append(replica)

    def _on_replica_lost(self, batch: list[_Job], loss: ReplicaLost) -> None:
        if not loss.was_running:
            self._replace_queue([*batch, *self._queue])
            return
        for job in batch:
            job.replicas_lost += 1
            if job.replicas_lost < job.limits.max_attempts:
                continue
            if job.replicas_lost == 1:
                _fail_job(job, ReplicaLostError(f"the replica that ran this request {loss}"))
            else:
                problem = (
                    f"this request was tried on {job.replicas_lost} replicas, and each was lost"
                )
                _fail_job(job, ReplicaLostError(problem, f"the last {loss}"))
        self._retry(batch, max_other_jobs=0)

    def _retry(self, batch: list[_Job], max_other_jobs: int) -> None:
        """Put a batch's unfinished jobs back at the head of the queue."""
        for job in batch:
            job.max_other_jobs = max_other_jobs
        self._replace_queue([*(job for job in batch if not job.future.done()), *self._queue])


def _fail_job(job: _Job, error: DlctlError) -> None:
    if not job.future.done():
        job.future.set_exception(error)
