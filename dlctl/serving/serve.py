"""`dlctl serve`: from a run folder to an endpoint, until a signal ends it."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import uvloop

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError
from dlctl.records.folder import RunFolder
from dlctl.serving.http.auth import Endpoint
from dlctl.serving.http.kserve_v2 import KServeCodec
from dlctl.serving.http.listener import listening
from dlctl.serving.http.routes import Routes
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.preflight import (
    PreparedReplicas,
    ServeReporter,
    load_served_run,
    prepare_replicas,
)
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.run_weights import RunWeights
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.update_code import project_run_file, with_copied_project
from dlctl.serving.weights import Weights
from dlctl.spec.load.spec_file import CliOverrides

_WATCH_SECONDS = 1.0


@dataclass
class ModelServer:
    folder: RunFolder
    changes: CliOverrides
    settings: InferenceSettings
    endpoint: Endpoint
    reporter: ServeReporter
    on_ready: Callable[[str, ReplicaManager, KServeCodec], None]
    use_best_weights: bool
    watch: bool
    update_code: bool
    memory_check: bool
    max_request_bytes: int

    def run(self, dialer: Connector) -> NoReturn:
        self._source = RunWeights(self.folder, self.use_best_weights)
        if self.watch and self.folder.is_supervised and not self._source.find():
            self.reporter.info("waiting for the run's first weights")
            while self.folder.is_supervised and not self._source.find():
                time.sleep(_WATCH_SECONDS / 4)
        present = project_run_file(self.folder) if self.update_code else None
        if present and not present.exists():
            self.reporter.warn(f"there is no {present}, so name a new `predict` with --set")
        file = load_served_run(self.folder, self.changes, self.settings, present)
        self._found = self._warned_of = self._source.find()
        _allow_many_connections()
        weights = self._source.take(self._found)
        with contextlib.ExitStack() as ending, file.locating_errors():
            if present:
                self.reporter.info(f"code: {present.parent}, as it is now")
                file = with_copied_project(file, ending)
            prepared = prepare_replicas(
                file, self.settings, self.memory_check, dialer, self.reporter, ending
            )
            raise uvloop.run(self._serve(file.config.name, prepared, weights))

    async def _serve(self, name: str, prepared: PreparedReplicas, weights: Weights) -> DlctlError:
        stopped, say = _first_signal(), self.reporter.info
        self._engine = engine = ReplicaManager(
            prepared.make_launcher(), prepared.slots, self.settings, say
        )
        self._reloading = asyncio.Lock()
        starting = asyncio.create_task(engine.start(weights))
        either: list[asyncio.Future[Any]] = [starting, stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if stopped.done():
            return stopped.result()
        starting.result()
        limits = SizeLimits(self.max_request_bytes)
        routes = Routes(name, engine, self.endpoint, limits, self._reload, self._unload)
        sample = routes.protocol.example_inputs()
        engine.set_smoke_test(sample, await engine.batcher.submit(sample))
        watching = asyncio.create_task(self._watch()) if self.watch else None
        try:
            async with listening(routes, self.endpoint, self.settings.timeout, self.reporter.warn):
                self.on_ready(name, engine, routes.protocol)
                ends: list[asyncio.Future[Any]] = [stopped, engine.failed]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                if stopped.done():
                    say("answering the requests under way; a second signal stops at once")
                if watching:
                    watching.cancel()
        finally:
            await engine.close(0)
        return engine.failed.result() if engine.failed.done() else stopped.result()

    async def _reload(self, *, if_changed: bool = False) -> None:
        async with self._reloading:
            found = await asyncio.wrap_future(run_in_thread(self._source.find))
            if if_changed and (self._engine.is_unloaded or found in (None, self._found)):
                return
            try:
                weights = await asyncio.wrap_future(run_in_thread(self._source.take, found))
                number = await self._engine.update(weights)
            except DlctlError as error:
                if not isinstance(error, HostError):  # which may pass, so --watch tries again
                    self._found = found
                if not if_changed or found != self._warned_of:
                    self._warned_of, kept = found, self._engine.version.number
                    said = [error.message, *error.hints[:-1]]
                    said += [] if self._engine.is_unloaded else [f"version {kept} is still served"]
                    self.reporter.warn("; ".join(said))
                raise
            self._found = found
            self.reporter.info(f"version {number}: {weights.source}")

    async def _unload(self) -> None:
        async with self._reloading:
            await self._engine.unload()
            self.reporter.info("the model is unloaded")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(DlctlError, OSError):
                await self._reload(if_changed=True)


def _allow_many_connections() -> None:
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(most % (1 << 63), 1 << 16)), most))


def _first_signal() -> asyncio.Future[StoppedError]:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[StoppedError] = loop.create_future()

    def note(number: int) -> None:
        if stopped.done():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        stopped.set_result(StoppedError.from_signal(number))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, note, number)
    return stopped
