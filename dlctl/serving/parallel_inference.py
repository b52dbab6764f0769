"""`dlctl.ParallelInference`: the engine of `dlctl serve`, for threads and asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import nn

from dlctl.agent.probe import hardware
from dlctl.backends.connector import Connector
from dlctl.errors import SpecError, UnavailableError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.host import Host
from dlctl.launch.preflight import greet
from dlctl.model.safetensors_files import write_tensors
from dlctl.serving.placement import local_cluster, place_replicas
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.replicas.base import ReplicaLauncher
from dlctl.serving.replicas.in_process import InProcessLauncher
from dlctl.serving.replicas.remote import PRELOAD_MODULES, RemoteLauncher, serving_fleet
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensors, slice_rows
from dlctl.serving.weights import Weights, Writer
from dlctl.serving.worker.entry import FUNCTIONS_FILE
from dlctl.serving.worker.model_spec import model_spec_from_functions
from dlctl.serving.worker.tensor_codec import rebuild, to_raw
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.tasks import Resources

Result = TypeVar("Result")
_log = logging.getLogger("dlctl")


class Prediction(NamedTuple):
    output: Any
    version: int


class ParallelInference:
    """Replicas of a model behind one queue. Any thread may call it.

    `model_factory` is called here once, for the weights that all replicas start with, and then in
    each replica. It may be a model instead. `predict(model, *inputs)` replaces the model's call.
    """

    def __init__(
        self,
        model_factory: Callable[[], nn.Module] | nn.Module,
        *,
        workers: int | None = None,
        inference_mode: str = "batched",
        load_balance: str = "fifo",
        batch_limit: int = 32,
        queue_limit: int = 64,
        queue_timeout: float | None = None,
        predict: Callable[..., Any] | None = None,
        timeout: float = 60,
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        self._settings = InferenceSettings.from_arguments(
            "ParallelInference",
            workers=workers,
            inference_mode=inference_mode,
            load_balance=load_balance,
            batch_limit=batch_limit,
            queue_limit=queue_limit,
            queue_timeout=queue_timeout,
            timeout=timeout,
            device=device,
            threads=threads,
        )
        is_model = isinstance(model_factory, nn.Module)
        build: Any = (lambda: model_factory) if is_model else model_factory
        if not isinstance(model := build() if callable(build) else build, nn.Module):
            problem = f"model_factory gave a {type(model).__name__}"
            raise SpecError(problem, "pass a function that returns a torch.nn.Module")
        self._functions = b"" if self._is_in_place else _pickled(build, predict)
        self._is_closed, self._admitting = False, threading.Lock()
        with contextlib.ExitStack() as ending:
            self._loop = ending.enter_context(_loop_in_thread())
            make_station = self._station_maker(build, predict, ending)
            self._call(self._start(make_station, self._weights("the model", model))).result()
            self._ending = ending.pop_all()

    @property
    def version(self) -> int:
        """1 at first, and one more for each update."""
        return self._engine.version.number

    def output(self, *inputs: Any, **named: Any) -> Any:
        """The model's result for these rows, as tensors on the CPU."""
        self._check_may_wait()
        future = self.submit(*inputs, **named)
        try:
            return future.result().output
        finally:
            future.cancel()

    async def output_async(self, *inputs: Any, **named: Any) -> Any:
        return (await asyncio.wrap_future(self.submit(*inputs, **named))).output

    def submit(self, *inputs: Any, **named: Any) -> Future[Prediction]:
        """Cancelling the future drops the work. One mapping stands for named inputs."""
        self._check_not_failed()
        is_mapping = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        given = dict(inputs[0]) if is_mapping else {str(n): each for n, each in enumerate(inputs)}
        return self._call(self._predict(_as_request(given | named)))

    def update_model(self, model: nn.Module | Mapping[str, torch.Tensor]) -> int:
        """Serve these weights from now on, and return their version. Bad ones raise SpecError."""
        self._check_may_wait()
        self._check_not_failed()
        try:
            return self._call(self._engine.update(self._weights("the update", model))).result()
        except CancelledError:
            raise UnavailableError("it was shut down during the update") from None

    def shutdown(self, timeout: float | None = None) -> None:
        """Requests under way get `timeout` seconds. Each then has its result, or an error."""
        self._check_may_wait()
        with self._admitting:
            if self._is_closed:
                return
            self._is_closed = True
        seconds = self._settings.timeout if timeout is None else timeout
        with self._ending:
            asyncio.run_coroutine_threadsafe(self._engine.close(seconds), self._loop).result()

    def __enter__(self) -> ParallelInference:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _is_in_place(self) -> bool:
        return self._settings.inference_mode == "inplace"

    def _check_may_wait(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            problem = "a future's callback runs on the thread that answers requests"
            raise SpecError(f"{problem}, so it cannot wait for one", "use submit there")

    def _check_not_failed(self) -> None:
        """Call this before reading the caller's tensors, which may be on the broken device."""
        if self._engine.failed.done():
            failure = self._engine.failed.result()
            raise UnavailableError(failure.message, *failure.hints)

    def _call(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._admitting:
            if not self._is_closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise UnavailableError("this ParallelInference has been shut down", "make a new one")

    def _station_maker(
        self, build: Any, predict: Any, ending: contextlib.ExitStack
    ) -> Callable[[], ReplicaLauncher]:
        if self._is_in_place:  # a copy, as an update must not touch the model that is in use
            recipe = model_spec_from_functions(lambda: copy.deepcopy(build()), predict)
            return lambda: InProcessLauncher(recipe, self._settings)
        outfit = HostRequirements(libraries={}, preload_modules=PRELOAD_MODULES)
        fleet = serving_fleet({LOCALHOST: HostSettings()}, outfit, Connector(), Interrupts())
        ending.callback(fleet.close)

        def equip(host: Host) -> None:
            greet(fleet, host).wait_for_forkserver()

        fleet.for_each(equip)
        order = {"folder": os.getcwd(), "path": list(map(os.path.abspath, sys.path))}
        return lambda: RemoteLauncher(fleet, equip, order, self._settings, _print, claims={})

    async def _start(self, make_station: Callable[[], ReplicaLauncher], weights: Weights) -> None:
        here = Resources(**hardware.resources({}))
        cluster = local_cluster(self._settings, here)
        seats = place_replicas(cluster, {LOCALHOST: here}, self._settings).tasks
        self._engine = ReplicaManager(make_station(), seats, self._settings, _log.warning)
        await self._engine.start(weights)

    async def _predict(self, inputs: RawTensors) -> Prediction:
        answer = await self._engine.batcher.submit(inputs)
        self._engine.set_smoke_test(slice_rows(inputs, 0, self._settings.batch_limit), answer)
        return Prediction(rebuild(answer.form, answer.outputs), answer.version)

    def _weights(self, origin: str, model: nn.Module | Mapping[str, torch.Tensor]) -> Weights:
        state = model.state_dict() if isinstance(model, nn.Module) else model
        if not isinstance(state, Mapping):
            raise SpecError(f"{origin} is a {type(state).__name__}", "pass a model or a state_dict")
        tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        if any("_packed_params" in name for name in state):
            hint = "pass the float model, and quantize it once inside `predict`"
            raise SpecError(f"{origin} has quantized weights, which cannot be copied", hint)
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise SpecError(f"{origin} has lazy layers with no weights yet", "call it once first")
        writers: dict[str, Writer] = {
            "model.safetensors": lambda file: write_tensors(file, tensors, {}),
            FUNCTIONS_FILE: lambda file: file.write(self._functions),
        }
        return Weights(origin, writers)


@contextlib.contextmanager
def _loop_in_thread() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def end_tasks() -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for late in (await asyncio.wait(tasks, timeout=0.2))[1]:
                late.cancel()
            await asyncio.wait(tasks)

    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(end_tasks(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _pickled(build: Any, predict: Any) -> bytes:
    try:
        return cloudpickle.dumps((build, predict))
    except Exception as error:
        hint = 'make what it needs inside the factory, or use inference_mode="inplace"'
        raise SpecError(f"model_factory cannot be sent to a process: {error}", hint) from None


def _as_request(given: Mapping[str, Any]) -> RawTensors:
    tensors: RawTensors = {}
    for name, value in given.items():
        try:
            tensors[name] = to_raw(
                value if isinstance(value, torch.Tensor) else torch.tensor(value)
            )
        except (TypeError, ValueError, RuntimeError):
            hint = "pass tensors or arrays, and put all else into `predict`"
            raise SpecError(f"input {name} is a {type(value).__name__}", hint) from None
    rows = {raw.shape[:1] for raw in tensors.values()}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(f"{name}: {list(raw.shape)}" for name, raw in tensors.items())
        hint = "the first axis of each is the batch; for one example, use x[None]"
        raise SpecError(f"the inputs ({shapes}) do not all have the same count of rows", hint)
    return tensors


def _print(task: str, text: str) -> None:
    print(text, end="", file=sys.stderr)
