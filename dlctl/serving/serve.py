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

from dlctl.errors import DlctlError, HostError, StoppedError
from dlctl.records.folder import RunFolder
from dlctl.serving.engine import Engine
from dlctl.serving.http.access import Access
from dlctl.serving.http.budget import Limits
from dlctl.serving.http.listener import listening
from dlctl.serving.http.protocol import Protocol
from dlctl.serving.http.routes import Routes
from dlctl.serving.present_code import project_run_file, with_copied_project
from dlctl.serving.run_weights import RunWeights
from dlctl.serving.served_run import Audience, Prepared, load_served, prepare
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.weights import Weights
from dlctl.spec.spec_file import Changes
from dlctl.transport.background import in_background
from dlctl.transport.dialer import Dialer

_WATCH_SECONDS = 1.0


@dataclass
class Service:
    folder: RunFolder
    changes: Changes
    settings: InferenceSettings
    access: Access
    audience: Audience
    on_ready: Callable[[str, Engine, Protocol], None]
    wants_best: bool
    watches: bool
    updates_code: bool
    memory_check: bool
    most_request_bytes: int

    def run(self, dialer: Dialer) -> NoReturn:
        self._source = RunWeights(self.folder, self.wants_best)
        if self.watches and self.folder.is_supervised and not self._source.find():
            self.audience.say("waiting for the run's first weights")
            while self.folder.is_supervised and not self._source.find():
                time.sleep(_WATCH_SECONDS / 4)
        present = project_run_file(self.folder) if self.updates_code else None
        if present and not present.exists():
            self.audience.warn(f"there is no {present}, so name a new `predict` with --set")
        file = load_served(self.folder, self.changes, self.settings, present)
        self._found = self._warned_of = self._source.find()
        _allow_many_connections()
        weights = self._source.take(self._found)
        with contextlib.ExitStack() as ending, file.locating_errors():
            if present:
                self.audience.say(f"code: {present.parent}, as it is now")
                file = with_copied_project(file, ending)
            prepared = prepare(
                file, self.settings, self.memory_check, dialer, self.audience, ending
            )
            raise uvloop.run(self._serve(file.config.name, prepared, weights))

    async def _serve(self, name: str, prepared: Prepared, weights: Weights) -> DlctlError:
        stopped, say = _first_signal(), self.audience.say
        self._engine = engine = Engine(prepared.make_station(), prepared.seats, self.settings, say)
        self._reloading = asyncio.Lock()
        starting = asyncio.create_task(engine.start(weights))
        either: list[asyncio.Future[Any]] = [starting, stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if stopped.done():
            return stopped.result()
        starting.result()
        limits = Limits(self.most_request_bytes)
        routes = Routes(name, engine, self.access, limits, self._reload, self._unload)
        sample = routes.protocol.example_inputs()
        engine.keep_as_sample(sample, await engine.batcher.submit(sample))
        watching = asyncio.create_task(self._watch()) if self.watches else None
        try:
            async with listening(routes, self.access, self.settings.timeout, self.audience.warn):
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
            found = await asyncio.wrap_future(in_background(self._source.find))
            if if_changed and (self._engine.is_unloaded or found in (None, self._found)):
                return
            try:
                weights = await asyncio.wrap_future(in_background(self._source.take, found))
                number = await self._engine.update(weights)
            except DlctlError as error:
                if not isinstance(error, HostError):  # which may pass, so --watch tries again
                    self._found = found
                if not if_changed or found != self._warned_of:
                    self._warned_of, kept = found, self._engine.version.number
                    said = [error.message, *error.hints[:-1]]
                    said += [] if self._engine.is_unloaded else [f"version {kept} is still served"]
                    self.audience.warn("; ".join(said))
                raise
            self._found = found
            self.audience.say(f"version {number}: {weights.origin}")

    async def _unload(self) -> None:
        async with self._reloading:
            await self._engine.unload()
            self.audience.say("the model is unloaded")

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
        stopped.set_result(StoppedError.by(number))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, note, number)
    return stopped
