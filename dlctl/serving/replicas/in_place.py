"""Replicas that are threads of this process, and share one model on each device."""

from __future__ import annotations

import contextlib
import functools
import gc
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from dlctl.agent.frames import Message
from dlctl.errors import InferenceError
from dlctl.serving.faults import reports_broken_context
from dlctl.serving.inside.recipes import Recipe
from dlctl.serving.inside.runner import Runner, reply_to
from dlctl.serving.replicas.base import Replica, Station, Version
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import Tensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement import PlacedTask
from dlctl.transport.background import in_background


class ThreadReplica(Replica):
    """A thread cannot be killed, so one that hangs is only left behind."""

    def __init__(
        self,
        seat: PlacedTask,
        version: int,
        timeout: float,
        runner: Future[Runner],
        on_broken_context: Callable[[Message], None],
    ) -> None:
        super().__init__(seat, version, timeout)
        self._on_broken_context = on_broken_context
        self._batches: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, args=[runner], daemon=True).start()

    def hear(self, message: Message, tensors: Tensors) -> None:
        super().hear(message, tensors)
        if reports_broken_context(message):
            self._on_broken_context(message)

    def _send(self, inputs: Tensors) -> None:
        self._batches.put(inputs)

    def _end(self) -> None:
        self._batches.put(None)

    def _work(self, runner: Future[Runner]) -> None:
        def begin() -> tuple[Message, Tensors]:
            if self.seat.device != "cpu":
                torch.cuda.set_device(self.seat.device)
            return {"signature": runner.result().signature}, {}

        self._answer(begin)
        while inputs := self._batches.get():
            self._answer(functools.partial(runner.result().run, inputs))

    def _answer(self, work: Callable[[], tuple[Message, Tensors]]) -> None:
        reply = reply_to(work)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.hear, *reply)


class ThreadStation(Station):
    def __init__(self, recipe: Recipe, settings: InferenceSettings) -> None:
        self._recipe, self._settings = recipe, settings
        self._runners: dict[Version, dict[str, Future[Runner]]] = {}
        if settings.threads:
            torch.set_num_threads(settings.threads)

    async def start(self, seat: PlacedTask, version: Version) -> Replica:
        runners, weights = self._runners.setdefault(version, {}), version.weights
        if seat.device not in runners:
            runners[seat.device] = in_background(self._load, weights, torch.device(seat.device))
        replica = ThreadReplica(
            seat, version.number, self._settings.timeout, runners[seat.device], self._fail
        )
        await replica.wait_until_ready()
        return replica

    def _load(self, weights: Weights, device: torch.device) -> Runner:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or a model's own .cuda() would take cuda:0
            gc.collect()  # a retired model may be in a reference cycle, and still hold GPU memory
        limit = self._settings.batch_limit
        return Runner(self._recipe, weights.paths(), weights.origin, device, limit)

    def _fail(self, reply: Message) -> None:
        """A new thread would have the same CUDA context. Only a new process gets another."""
        self.on_failure(
            InferenceError(
                f"a request broke this process's CUDA context: {reply['error']['message']}",
                "in the inference mode inplace, only a restart of the process repairs that",
                "the modes batched and sequential replace the replica and go on",
            )
        )

    def forget(self, version: Version) -> None:
        self._runners.pop(version, None)
        super().forget(version)
