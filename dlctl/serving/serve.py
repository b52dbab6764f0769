"""Implements `dlctl serve`: serves a run folder over HTTP until a signal stops it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import resource
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import uvloop

from dlctl.agent.probe import hardware
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, SpecError, StoppedError
from dlctl.records.folder import RunFolder
from dlctl.serving.batcher import Batcher
from dlctl.serving.generation.pool import EnginePool
from dlctl.serving.generation.routes import OpenAIRoutes
from dlctl.serving.http.auth import Endpoint
from dlctl.serving.http.listener import listening
from dlctl.serving.http.messages import RouteTable
from dlctl.serving.http.processes.channel import ProcessSetup
from dlctl.serving.http.processes.pool import HTTPProcessPool
from dlctl.serving.http.routes import Routes
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.preflight import (
    PreparedReplicas,
    ServeReporter,
    load_served_run,
    prepare_replicas,
)
from dlctl.serving.pretrained import is_generative
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.run_weights import RunWeights
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.update_code import project_run_file, with_copied_project
from dlctl.serving.weights import Weights
from dlctl.spec.load.spec_file import CliOverrides
from dlctl.spec.run.config import RunConfig

_WATCH_SECONDS = 1.0
_MAX_OPEN_FILES = 1 << 16
_MAX_DEFAULT_HTTP_PROCESSES = 4
_CAN_PASS_CONNECTIONS = sys.platform == "linux"  # macOS may drop one that its sender has closed.


def default_http_processes(replicas: int, cores: int) -> int:
    """Return the default of --http-processes. More than one pays only with spare cores."""
    return max(1, min(replicas, cores // 4, _MAX_DEFAULT_HTTP_PROCESSES))


@dataclass
class ModelServer:
    """Starts the replicas and the HTTP server for a run, and reloads the run's weights."""

    folder: RunFolder
    changes: CliOverrides
    settings: InferenceSettings
    endpoint: Endpoint
    reporter: ServeReporter
    use_best_weights: bool
    watch: bool
    update_code: bool
    memory_check: bool
    max_request_bytes: int
    http_processes: int | None

    def run(self, connector: Connector) -> NoReturn:
        """Serve until a signal or a fatal error, and then raise the reason."""
        self._run_weights = RunWeights(self.folder, self.use_best_weights)
        if self.watch:
            self._wait_for_first_weights()
        current_run_file = project_run_file(self.folder) if self.update_code else None
        if current_run_file and not current_run_file.exists():
            self.reporter.warn(
                f"there is no {current_run_file}, so name a new `predict` with --set"
            )
        file = load_served_run(self.folder, self.changes, self.settings, current_run_file)
        if not _CAN_PASS_CONNECTIONS and (self.http_processes or 1) > 1:
            raise SpecError("--http-processes needs Linux", "leave it out")
        if is_generative(file.config) and (self.http_processes or 1) > 1:
            problem = "--http-processes is not for a language model, which has little to parse"
            raise SpecError(problem, "leave it out")
        self._last_tried = self._last_warned_about = self._run_weights.find()
        _raise_open_file_limit()
        weights = self._run_weights.copy(self._last_tried)
        with contextlib.ExitStack() as cleanup, file.locating_errors():
            if current_run_file:
                self.reporter.info(f"code: {current_run_file.parent}, as it is now")
                file = with_copied_project(file, cleanup)
            prepared = prepare_replicas(
                file, self.settings, self.memory_check, connector, self.reporter, cleanup
            )
            raise uvloop.run(self._serve(file.config, prepared, weights))

    def _wait_for_first_weights(self) -> None:
        if self.folder.is_supervised and not self._run_weights.find():
            self.reporter.info("waiting for the run's first weights")
            while self.folder.is_supervised and not self._run_weights.find():
                time.sleep(_WATCH_SECONDS / 4)

    async def _serve(
        self, config: RunConfig, prepared: PreparedReplicas, weights: Weights
    ) -> DlctlError:
        """Serve, and return the reason why serving ended."""
        stopped = _first_signal()
        queue = (EnginePool if is_generative(config) else Batcher)(self.settings)
        self._manager: ReplicaManager[Any]
        self._manager = manager = ReplicaManager(
            queue, prepared.make_launcher(), prepared.slots, self.settings, self.reporter.info
        )
        self._reload_lock = asyncio.Lock()
        starting = asyncio.create_task(manager.start(weights))
        await _wait_for_any(starting, stopped)
        if stopped.done():
            return stopped.result()
        starting.result()
        routes, show_endpoint = await self._make_routes(config)
        watcher = asyncio.create_task(self._watch_weights()) if self.watch else None
        warn = self.reporter.warn
        try:
            others = await self._start_http_processes(config.name, routes)
            async with listening(routes, self.endpoint, self.settings.timeout, warn, others):
                show_endpoint()
                await _wait_for_any(stopped, manager.failed)
                if stopped.done():
                    self.reporter.info(
                        "answering the requests under way; a second signal stops at once"
                    )
                if watcher:
                    watcher.cancel()
        finally:
            await manager.close(0)
        return manager.failed.result() if manager.failed.done() else stopped.result()

    async def _make_routes(self, config: RunConfig) -> tuple[RouteTable, Callable[[], None]]:
        """Return the model's routes, and a function that tells the user how to call them."""
        name, manager, limits = config.name, self._manager, SizeLimits(self.max_request_bytes)
        if is_generative(config):
            has_chat = manager.batcher.replicas[0].engine["has_chat_template"]
            show = functools.partial(self.reporter.show_openai_endpoint, name, manager, has_chat)
            return OpenAIRoutes(name, manager, self.endpoint, limits), show
        routes = Routes(name, manager, self.endpoint, limits, self._reload, self._unload)
        example = routes.codec.example_inputs()
        manager.set_smoke_test(example, await manager.batcher.submit(example))
        labels = (config.pretrained and config.pretrained.labels) or []
        return routes, lambda: self.reporter.show_endpoint(name, manager, routes.codec, labels)

    async def _start_http_processes(self, name: str, routes: RouteTable) -> HTTPProcessPool | None:
        """Start the HTTP processes other than this one, if there are to be any."""
        manager = self._manager
        default = default_http_processes(len(manager.slots), hardware.cores())
        count = (self.http_processes or default) - 1
        if not (count > 0 and _CAN_PASS_CONNECTIONS and isinstance(routes, Routes)):
            return None
        assert manager.signature
        setup = ProcessSetup(name, manager.signature, self.endpoint.access, self.max_request_bytes)
        pool = HTTPProcessPool(setup, routes, manager.batcher, self.reporter.warn)
        await pool.start(count)
        return pool

    async def _reload(self, *, if_changed: bool = False) -> None:
        """Serve the run's current weights. If they are refused, warn and raise the reason."""
        async with self._reload_lock:
            files = await asyncio.wrap_future(run_in_thread(self._run_weights.find))
            if if_changed and (self._manager.is_unloaded or files in (None, self._last_tried)):
                return
            try:
                weights = await asyncio.wrap_future(run_in_thread(self._run_weights.copy, files))
                number = await self._manager.update(weights)
            except DlctlError as error:
                # A HostError may be temporary, so --watch tries the same files again.
                if not isinstance(error, HostError):
                    self._last_tried = files
                if not if_changed or files != self._last_warned_about:
                    self._last_warned_about = files
                    self._warn_of_refused_update(error)
                raise
            self._last_tried = files
            self.reporter.info(f"version {number}: {weights.source}")

    def _warn_of_refused_update(self, error: DlctlError) -> None:
        parts = [error.message, *error.hints[:-1]]
        if not self._manager.is_unloaded:
            parts.append(f"version {self._manager.version.number} is still served")
        self.reporter.warn("; ".join(parts))

    async def _unload(self) -> None:
        async with self._reload_lock:
            await self._manager.unload()
            self.reporter.info("the model is unloaded")

    async def _watch_weights(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(DlctlError, OSError):
                await self._reload(if_changed=True)


async def _wait_for_any(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _raise_open_file_limit() -> None:
    """Allow many connections, each of which takes a file descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _first_signal() -> asyncio.Future[StoppedError]:
    """Return a future for the first SIGINT or SIGTERM. A second signal ends the process."""
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[StoppedError] = loop.create_future()

    def on_signal(number: int) -> None:
        if stopped.done():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        stopped.set_result(StoppedError.from_signal(number))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    return stopped
