"""Runs replicas as threads of the server's process, for the inference mode `inplace`.

The threads on one device share one model. `dlctl serve` imports this module, and with it torch,
only in that mode.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from dlctl.concurrency import run_in_thread
from dlctl.errors import InferenceError
from dlctl.protocol.serving import ErrorReply, Reply
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensors
from dlctl.serving.weights import Weights
from dlctl.serving.worker.model_runner import ModelRunner, reply_or_error
from dlctl.serving.worker.model_spec import ModelSpec, model_spec_from_config
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.placement.tasks import PlacedTask


class ThreadReplica(Replica):
    """A replica that is a thread. A thread cannot be killed, so one that hangs is abandoned."""

    def __init__(
        self,
        slot: PlacedTask,
        version: int,
        timeout: float,
        runner: Future[ModelRunner],
        on_broken_context: Callable[[ErrorReply], None],
    ) -> None:
        super().__init__(slot, version, timeout)
        self._on_broken_context = on_broken_context
        self._batches: queue.SimpleQueue[RawTensors | None] = queue.SimpleQueue()
        threading.Thread(target=self._run_batches, args=[runner], daemon=True).start()

    def on_reply(self, reply: Reply, tensors: RawTensors) -> None:
        super().on_reply(reply, tensors)
        if reply["type"] == "error" and reply["cause"] == "broken_cuda_context":
            self._on_broken_context(reply)

    def _send(self, inputs: RawTensors) -> None:
        self._batches.put(inputs)

    def _stop(self) -> None:
        self._batches.put(None)

    def _run_batches(self, runner: Future[ModelRunner]) -> None:
        def wait_for_model() -> tuple[Reply, RawTensors]:
            if self.slot.device != "cpu":
                torch.cuda.set_device(self.slot.device)
            return {"type": "ready", "signature": runner.result().signature}, {}

        self._reply_with(wait_for_model)
        while inputs := self._batches.get():
            self._reply_with(functools.partial(runner.result().run, inputs))

    def _reply_with(self, work: Callable[[], tuple[Reply, RawTensors]]) -> None:
        reply, tensors = reply_or_error(work)
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self.on_reply, reply, tensors)


class InProcessLauncher(ReplicaLauncher):
    """Starts thread replicas, and loads the model once for each version and device."""

    def __init__(self, model_spec: ModelSpec, settings: InferenceSettings) -> None:
        self._model_spec, self._settings = model_spec, settings
        self._runners: dict[ModelVersion, dict[str, Future[ModelRunner]]] = {}
        if settings.threads:
            torch.set_num_threads(settings.threads)

    async def start(self, slot: PlacedTask, version: ModelVersion) -> Replica:
        runners, weights = self._runners.setdefault(version, {}), version.weights
        if slot.device not in runners:
            runners[slot.device] = run_in_thread(self._load, weights, torch.device(slot.device))
        runner, timeout = runners[slot.device], self._settings.timeout
        replica = ThreadReplica(slot, version.number, timeout, runner, self._on_broken_context)
        await replica.wait_until_ready()
        return replica

    def release_version(self, version: ModelVersion) -> None:
        self._runners.pop(version, None)
        super().release_version(version)

    def _load(self, weights: Weights, device: torch.device) -> ModelRunner:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or a call to .cuda() in the model would use cuda:0
            gc.collect()  # a retired model may be in a reference cycle, and still hold GPU memory
        batch_limit = self._settings.batch_limit
        return ModelRunner(self._model_spec, weights.paths(), weights.source, device, batch_limit)

    def _on_broken_context(self, reply: ErrorReply) -> None:
        """Stop serving, because a new thread would have the same broken CUDA context."""
        self.on_failure(
            InferenceError(
                f"a request broke this process's CUDA context: {reply['error']['message']}",
                "in the inference mode inplace, only a restart of the process repairs that",
                "the modes batched and sequential replace the replica and go on",
            )
        )


def in_process_launcher(file: RunFile, settings: InferenceSettings) -> InProcessLauncher:
    """Make a launcher that loads a run's model into this process."""
    sys.dont_write_bytecode = True  # the code is in the run folder, which serving must not change
    return InProcessLauncher(model_spec_from_config(file.config, file.project), settings)
