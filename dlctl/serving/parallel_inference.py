"""Implements `dlctl.ParallelInference`: the batching and replicas of `dlctl serve`, in Python."""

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
from dlctl.hosts.provision import Provisioner, Reprovisioner
from dlctl.model.safetensors_files import write_tensors
from dlctl.protocol.task_specs import CallerModelSource
from dlctl.serving.batcher import Batcher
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
from dlctl.serving.worker.tensor_codec import to_raw, unflatten_output
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.tasks import Resources

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The model's result for one request, and the version of the weights that produced it."""

    output: Any
    version: int


class ParallelInference:
    """Runs replicas of a model behind one batching queue. Any thread may call its methods.

    `model_factory` is called once in this process, for the weights that all replicas start with,
    and then once in each replica. A model may be passed in its place. If `predict` is given, each
    batch runs as `predict(model, *inputs)` instead of `model(*inputs)`.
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
        self._pickled_functions = b"" if self._is_in_place else _pickle_functions(build, predict)
        self._is_closed, self._submit_lock = False, threading.Lock()
        with contextlib.ExitStack() as cleanup:
            self._loop = cleanup.enter_context(_loop_in_thread())
            make_launcher = self._launcher_factory(build, predict, cleanup)
            self._run_in_loop(
                self._start(make_launcher, self._snapshot_weights("the model", model))
            ).result()
            self._cleanup = cleanup.pop_all()

    @property
    def version(self) -> int:
        """The version of the weights: 1 at first, and one more after each update."""
        return self._manager.version.number

    def output(self, *inputs: Any, **named: Any) -> Any:
        """Wait for the model's result for these rows, and return it as tensors on the CPU."""
        self._check_may_wait()
        future = self.submit(*inputs, **named)
        try:
            return future.result().output
        finally:
            future.cancel()

    async def output_async(self, *inputs: Any, **named: Any) -> Any:
        """Do the same as `output`, without blocking the event loop."""
        return (await asyncio.wrap_future(self.submit(*inputs, **named))).output

    def submit(self, *inputs: Any, **named: Any) -> Future[Prediction]:
        """Queue a request. Cancelling the future drops the work.

        A mapping that is the only positional argument is taken as named inputs.
        """
        self._check_not_failed()
        is_mapping = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        values = dict(inputs[0]) if is_mapping else {str(n): each for n, each in enumerate(inputs)}
        return self._run_in_loop(self._predict(_to_raw_inputs(values | named)))

    def update_model(self, model: nn.Module | Mapping[str, torch.Tensor]) -> int:
        """Serve these weights from now on, and return their version.

        Raises SpecError if the weights are refused. The old weights are then still served.
        """
        self._check_may_wait()
        self._check_not_failed()
        try:
            return self._run_in_loop(
                self._manager.update(self._snapshot_weights("the update", model))
            ).result()
        except CancelledError:
            raise UnavailableError("serving was shut down during the update") from None

    def shutdown(self, timeout: float | None = None) -> None:
        """Give the accepted requests `timeout` seconds, fail the rest, and end the replicas."""
        self._check_may_wait()
        with self._submit_lock:
            if self._is_closed:
                return
            self._is_closed = True
        seconds = self._settings.timeout if timeout is None else timeout
        with self._cleanup:
            asyncio.run_coroutine_threadsafe(self._manager.close(seconds), self._loop).result()

    def __enter__(self) -> ParallelInference:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _is_in_place(self) -> bool:
        return self._settings.inference_mode == "inplace"

    def _check_may_wait(self) -> None:
        """Refuse to block the event loop's own thread, which would deadlock."""
        if asyncio._get_running_loop() is self._loop:
            problem = "a future's callback runs on the thread that answers requests"
            raise SpecError(f"{problem}, so it cannot wait for one", "use submit there")

    def _check_not_failed(self) -> None:
        """Call this before reading the caller's tensors, which may be on the broken device."""
        if self._manager.failed.done():
            failure = self._manager.failed.result()
            raise UnavailableError(failure.message, *failure.hints)

    def _run_in_loop(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._submit_lock:
            if not self._is_closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise UnavailableError("this ParallelInference has been shut down", "make a new one")

    def _launcher_factory(
        self, build: Any, predict: Any, cleanup: contextlib.ExitStack
    ) -> Callable[[], ReplicaLauncher]:
        if self._is_in_place:
            # Each version gets a copy, because an update must not change the model that is in use.
            model_spec = model_spec_from_functions(lambda: copy.deepcopy(build()), predict)
            return lambda: InProcessLauncher(model_spec, self._settings)
        requirements = HostRequirements(libraries={}, preload_modules=PRELOAD_MODULES)
        fleet = serving_fleet({LOCALHOST: HostSettings()}, requirements, Connector(), Interrupts())
        cleanup.callback(fleet.close)
        Provisioner(fleet).provision()

        def reprovision(host: Host) -> None:
            Reprovisioner(fleet, host).provision()

        model_source = CallerModelSource(
            folder=os.getcwd(), path=list(map(os.path.abspath, sys.path))
        )
        return lambda: RemoteLauncher(
            fleet, reprovision, model_source, self._settings, _print_replica_output, claims={}
        )

    async def _start(self, make_launcher: Callable[[], ReplicaLauncher], weights: Weights) -> None:
        resources = Resources(**hardware.resources({}))
        cluster = local_cluster(self._settings, resources)
        slots = place_replicas(cluster, {LOCALHOST: resources}, self._settings).tasks
        self._manager = ReplicaManager(
            Batcher(self._settings), make_launcher(), slots, self._settings, _log.warning
        )
        await self._manager.start(weights)

    async def _predict(self, inputs: RawTensors) -> Prediction:
        output = await self._manager.batcher.submit(inputs)
        self._manager.set_smoke_test(slice_rows(inputs, 0, self._settings.batch_limit), output)
        return Prediction(unflatten_output(output.structure, output.tensors), output.version)

    def _snapshot_weights(
        self, source: str, model: nn.Module | Mapping[str, torch.Tensor]
    ) -> Weights:
        state = model.state_dict() if isinstance(model, nn.Module) else model
        if not isinstance(state, Mapping):
            raise SpecError(f"{source} is a {type(state).__name__}", "pass a model or a state_dict")
        tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        if any("_packed_params" in name for name in state):
            hint = "pass the float model, and quantize it once inside `predict`"
            raise SpecError(f"{source} has quantized weights, which cannot be copied", hint)
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise SpecError(f"{source} has lazy layers with no weights yet", "call it once first")
        writers: dict[str, Writer] = {
            "model.safetensors": lambda file: write_tensors(file, tensors, {}),
            FUNCTIONS_FILE: lambda file: file.write(self._pickled_functions),
        }
        return Weights(source, writers)


@contextlib.contextmanager
def _loop_in_thread() -> Iterator[asyncio.AbstractEventLoop]:
    """Run an event loop in a new thread for the duration of the block."""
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


def _pickle_functions(build: Any, predict: Any) -> bytes:
    try:
        return cloudpickle.dumps((build, predict))
    except Exception as error:
        hint = 'make what it needs inside the factory, or use inference_mode="inplace"'
        raise SpecError(f"model_factory cannot be sent to a process: {error}", hint) from None


def _to_raw_inputs(values: Mapping[str, Any]) -> RawTensors:
    """Copy a caller's inputs to raw tensors, and check that they have the same rows."""
    tensors: RawTensors = {}
    for name, value in values.items():
        try:
            tensors[name] = to_raw(
                value if isinstance(value, torch.Tensor) else torch.tensor(value)
            )
        except (TypeError, ValueError, RuntimeError):
            hint = "pass tensors or arrays, and put everything else into `predict`"
            raise SpecError(f"input {name} is a {type(value).__name__}", hint) from None
    rows = {raw.shape[:1] for raw in tensors.values()}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(f"{name}: {list(raw.shape)}" for name, raw in tensors.items())
        hint = "the first axis of each is the batch; for one example, use x[None]"
        raise SpecError(f"the inputs ({shapes}) do not all have the same count of rows", hint)
    return tensors


def _print_replica_output(task: str, text: str) -> None:
    print(text, end="", file=sys.stderr)
