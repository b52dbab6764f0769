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

from dlctl.concurrency import run_in_thread
from dlctl.errors import InferenceError
from dlctl.protocol.frames import JsonObject
from dlctl.serving.errors import reports_broken_context
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensors
from dlctl.serving.weights import Weights
from dlctl.serving.worker.model_runner import ModelRunner, reply_to
from dlctl.serving.worker.model_spec import ModelSpec
from dlctl.spec.placement.tasks import PlacedTask


class ThreadReplica(Replica):
    """A thread cannot be killed, so one that hangs is only left behind."""

    def __init__(
        self,
        seat: PlacedTask,
        version: int,
        timeout: float,
        runner: Future[ModelRunner],
        on_broken_context: Callable[[JsonObject], None],
    ) -> None:
        super().__init__(seat, version, timeout)
        self._on_broken_context = on_broken_context
        self._batches: queue.SimpleQueue[RawTensors | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, args=[runner], daemon=True).start()

    def on_reply(self, message: JsonObject, tensors: RawTensors) -> None:
        super().on_reply(message, tensors)
        if reports_broken_context(message):
            self._on_broken_context(message)

    def _send(self, inputs: RawTensors) -> None:
        self._batches.put(inputs)

    def _end(self) -> None:
        self._batches.put(None)

    def _work(self, runner: Future[ModelRunner]) -> None:
        def begin() -> tuple[JsonObject, RawTensors]:
            if self.slot.device != "cpu":
                torch.cuda.set_device(self.slot.device)
            return {"signature": runner.result().signature}, {}

        self._answer(begin)
        while inputs := self._batches.get():
            self._answer(functools.partial(runner.result().run, inputs))

    def _answer(self, work: Callable[[], tuple[JsonObject, RawTensors]]) -> None:
        reply = reply_to(work)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.on_reply, *reply)


class InProcessLauncher(ReplicaLauncher):
    def __init__(self, recipe: ModelSpec, settings: InferenceSettings) -> None:
        self._recipe, self._settings = recipe, settings
        self._runners: dict[ModelVersion, dict[str, Future[ModelRunner]]] = {}
        if settings.threads:
            torch.set_num_threads(settings.threads)

    async def start(self, seat: PlacedTask, version: ModelVersion) -> Replica:
        runners, weights = self._runners.setdefault(version, {}), version.weights
        if seat.device not in runners:
            runners[seat.device] = run_in_thread(self._load, weights, torch.device(seat.device))
        replica = ThreadReplica(
            seat, version.number, self._settings.timeout, runners[seat.device], self._fail
        )
        await replica.wait_until_ready()
        return replica

    def _load(self, weights: Weights, device: torch.device) -> ModelRunner:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or a model's own .cuda() would take cuda:0
            gc.collect()  # a retired model may be in a reference cycle, and still hold GPU memory
        limit = self._settings.batch_limit
        return ModelRunner(self._recipe, weights.paths(), weights.source, device, limit)

    def _fail(self, reply: JsonObject) -> None:
        """A new thread would have the same CUDA context. Only a new process gets another."""
        self.on_failure(
            InferenceError(
                f"a request broke this process's CUDA context: {reply['error']['message']}",
                "in the inference mode inplace, only a restart of the process repairs that",
                "the modes batched and sequential replace the replica and go on",
            )
        )

    def release_version(self, version: ModelVersion) -> None:
        self._runners.pop(version, None)
        super().release_version(version)
