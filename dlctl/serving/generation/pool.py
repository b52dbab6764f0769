"""Queues generation requests, and gives each to an engine that has room for it."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Callable

from dlctl.errors import DlctlError, QueueFullError, UnavailableError
from dlctl.serving.generation.replica import EngineReplica, EngineReply
from dlctl.serving.replicas.base import Replica
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.units import format_duration

_SHUT_DOWN = "serving is shutting down"


class EnginePool:
    """The `Dispatcher` of a language model. An engine has `batch_limit` requests at most.

    The engines do their own batching. Call the pool only from the event loop that made it.
    """

    def __init__(self, settings: InferenceSettings) -> None:
        self.rejection: DlctlError | None = None
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._engines: list[EngineReplica] = []
        self._running: Counter[EngineReplica] = Counter()
        self._queue: deque[asyncio.Future[EngineReplica]] = deque()

    @property
    def replicas(self) -> list[EngineReplica]:
        return [engine for engine in self._engines if not engine.ended.done()]

    @property
    def queue_length(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> int:
        return self._running.total()

    def add(self, replica: Replica) -> None:
        assert isinstance(replica, EngineReplica)
        self._engines = [*self.replicas, replica]
        self._dispatch()

    def retire(self, replica: Replica) -> None:
        self._engines = [engine for engine in self._engines if engine is not replica]
        if replica not in self._running:
            replica.close()

    def check_capacity(self) -> None:
        """Raise UnavailableError if a new request would be rejected now."""
        if self.rejection:
            raise UnavailableError(self.rejection.message, *self.rejection.hints)
        if self.queue_length >= self._settings.queue_limit:
            hint = "try again later, or raise the queue limit or the count of workers"
            raise QueueFullError(f"{self.queue_length} requests are waiting already", hint)

    async def submit(self, path: str, make_body: Callable[[EngineReplica], bytes]) -> EngineReply:
        """Wait for an engine, and send it the request. The caller must close the reply."""
        self.check_capacity()
        turn: asyncio.Future[EngineReplica] = self._loop.create_future()
        self._queue.append(turn)
        self._dispatch()
        try:
            if not turn.done():
                await asyncio.wait([turn], timeout=self._settings.queue_timeout)
            if not turn.done():
                waited = format_duration(self._settings.queue_timeout or 0)
                raise UnavailableError(f"no engine had room in {waited}", "try again later")
            engine = turn.result()
            if engine.ended.done():
                raise UnavailableError(f"the engine {engine.ended.result()}", "try again")
            return engine.post(path, make_body(engine), lambda: self._release(engine))
        except BaseException:
            if not turn.done():
                self._queue.remove(turn)
            elif not turn.exception():
                self._release(turn.result())
            raise

    def fail_queued(self, problem: str, *hints: str) -> None:
        while self._queue:
            self._queue.popleft().set_exception(UnavailableError(problem, *hints))

    def fail(self, error: DlctlError) -> None:
        self.rejection = error
        self.fail_queued(error.message, *error.hints)
        for engine in [*self._engines, *self._running]:
            engine.close()

    async def close(self, seconds: float) -> None:
        self.rejection = UnavailableError(_SHUT_DOWN)
        await self.drain(seconds)

    async def drain(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while (self._queue or self._running) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        self.fail_queued(_SHUT_DOWN)
        for engine in list(self._running):
            engine.close()

    def _dispatch(self) -> None:
        while self._queue:
            limit = self._settings.batch_limit
            free = [engine for engine in self.replicas if self._running[engine] < limit]
            if not free:
                return
            in_turn = self._settings.load_balance == "round-robin"
            engine = free[0] if in_turn else min(free, key=self._running.__getitem__)
            self._engines.remove(engine)
            self._engines.append(engine)
            self._running[engine] += 1
            self._queue.popleft().set_result(engine)

    def _release(self, engine: EngineReplica) -> None:
        self._running -= Counter([engine])
        if engine not in self._running and engine not in self._engines:  # It has been retired.
            engine.close()
        self._dispatch()
