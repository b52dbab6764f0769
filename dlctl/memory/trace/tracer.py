"""Traces the run's own step at any batch size and under any cache settings, on one model."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dlctl.memory.cuda.emulation import cuda_workspace_bytes, emulating_cuda
from dlctl.memory.messages import StepMode
from dlctl.memory.ops.dispatch import paused
from dlctl.memory.ops.signature import TensorMeta, is_dense
from dlctl.memory.trace.recorder import TraceRecorder
from dlctl.memory.trace.sample_batches import SampleBatches, SkippedBatchError
from dlctl.memory.trace.shape_executor import ShapeExecutor
from dlctl.memory.trace.step_trace import UPDATE, Block, SavedTensor, Trace
from dlctl.memory.trace.unbacked_tensor import Taint, add_taint, taint_of
from dlctl.memory.trace.unbacked_tensor import hollow_tensor as hollow
from dlctl.memory.trace.workload import Workload
from dlctl.model.activations.offload import Offloader, using_offloader
from dlctl.model.activations.policy import cached_units, temporary_cache_settings
from dlctl.spec.run.activations import CacheMode, CacheSettings
from dlctl.spec.run.config import RunConfig

_COMPUTED_BYTES = 24 << 20
"""How much of building the model, and of each forward pass, may be computed for real."""
_MOST_SKIPS = 8


class Tracer:
    """With `real`, the model has its weights and every operator runs."""

    def __init__(
        self, config: RunConfig, mode: StepMode, device: str, *, real: bool = False
    ) -> None:
        self.device = device
        self.real = real
        self._runner = ShapeExecutor()
        self._recorder = TraceRecorder(None if real else self._runner)
        self._warm = False
        with self.surroundings(), _mapping_weight_files(self._recorder):
            self.workload = Workload(config, mode, torch.device("cpu"))
        built = self._recorder.end(0)
        resident = (block for block in built.blocks if block.role or not block.is_foreign)
        self.building_bytes = int(built.curve(resident).max(initial=0))
        self.model = self.workload.model
        self._recorder.names = {module: name for name, module in self.model.named_modules()}

    @property
    def guesses(self) -> list[str]:
        return list(self._runner.guesses)

    def trace(
        self, samples: SampleBatches, batch_size: int, cache: CacheSettings, *, survey: bool = False
    ) -> Trace:
        """One steady step. In a survey autograd holds nothing, and what it saves is listed."""
        with self.surroundings(), temporary_cache_settings(self.model, cache):
            batch = self._batch(samples, batch_size)
            self.workload.prepare(batch, read=lambda value: 1.0)
            modes = [mode for _, mode in cached_units(self.model)]
            first = None
            if not self._warm or (CacheMode.NONE in modes and self.workload.training):
                first = self._step(batch, batch_size)
                gc.collect(1)
                self._warm = True
            with self._surveying() if survey else contextlib.nullcontext():
                trace = self._step(batch, batch_size)
            del batch
        if first and not survey:
            trace.first_step_extra = _extra_of(first, trace)
        return self._with_scratch(trace)

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        """Trace one batch of evaluation, beside all that the training steps have left."""
        with self.surroundings():
            batch = self._batch(samples, batch_size)
            self._begin()
            outputs = self.workload.evaluate(batch)
            trace = self._recorder.end(batch_size)
            del batch
        trace.outputs = outputs
        return self._with_scratch(trace)

    def shaped_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for _, parameter in self._owned("parameters")]

    def _batch(self, samples: SampleBatches, size: int) -> Any:
        with self._recorder.overlooking():  # the data set, from which the batch is taken
            batch = self.workload.needed_part(samples.batch(size))
        self._recorder.label(batch, "batch", "")
        return batch

    def _with_scratch(self, trace: Trace) -> Trace:
        if self.device == "cuda" and not self.real:
            for operator in trace.operators:
                operator.scratch = cuda_workspace_bytes(operator.kernel) if operator.kernel else 0
        return trace

    def _step(self, batch: Any, size: int) -> Trace:
        for _ in range(_MOST_SKIPS):  # a step may skip by its own count, or at random
            self._begin()
            if self.workload.step(batch, size, self._before_update):
                self._label_state()
                return self._recorder.end(size)
        raise SkippedBatchError("the step returned None for every batch that was tried")

    def _begin(self) -> None:
        self._label_state()
        self._recorder.begin()
        self._runner.allow(_COMPUTED_BYTES)

    def _before_update(self) -> None:
        self._recorder.phase = UPDATE
        self._runner.allow(0)
        for layer, parameter in self._owned("parameters"):
            self._recorder.label(parameter.grad, "parameter_gradients", layer)

    def _label_state(self) -> None:
        learner = self.workload.learner
        state = getattr(learner.optimizer, "state", {}) if learner else {}
        for layer, buffer in self._owned("buffers"):
            self._recorder.label(buffer, "working_fixed", layer)
        for layer, parameter in self._owned("parameters"):
            self._recorder.label(parameter, "parameters", layer)
            self._recorder.label(state.get(parameter), "updater_state", layer)
            if not self.real:
                add_taint(parameter, Taint.HOLLOW)

    def _owned(self, kind: str) -> Iterator[tuple[str, Any]]:
        for name, tensor in getattr(self.model, f"named_{kind}")():
            if not torch.nn.parameter.is_lazy(tensor):
                yield name.rpartition(".")[0], tensor

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Hold this around user code that touches the model, whose tensors may be hollow."""
        self._runner.allow(_COMPUTED_BYTES)
        random_state = torch.get_rng_state

        def counted_random_state() -> Tensor:
            # torch's checkpoint keeps one for each call, made with no operator.
            state = random_state()
            self._recorder.label(state, "cached_fixed" if self.device == "cpu" else "offloaded")
            return state

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(patch("torch.get_rng_state", counted_random_state))
            if not self.real:
                stack.enter_context(self._runner.guarding_reads())
            if self.device == "cuda":
                stack.enter_context(using_offloader(_TracedLink(self._recorder)))
                stack.enter_context(emulating_cuda(computing=self.real))
            stack.enter_context(self._recorder.recording())
            yield

    def _surveying(self) -> saved_tensors_hooks:
        copies: dict[Any, Tensor] = {}  # every block saves the same rotary table, or mask

        def twin_of(tensor: Tensor, block: Block) -> Tensor:
            if taint_of(tensor) is Taint.HOLLOW:
                return hollow(TensorMeta.of(tensor))
            key = block, tensor._version, tensor.storage_offset(), TensorMeta.of(tensor)
            if key not in copies:
                copies[key] = tensor.detach().clone()
                add_taint(copies[key], taint_of(tensor))
            return copies[key]

        def pack(tensor: Tensor) -> Any:
            blocks = self._recorder.blocks_of(tensor) if is_dense(tensor) else []
            if not blocks or blocks[0].born < 0:
                return tensor.detach()
            with paused():
                twin = twin_of(tensor, blocks[0])
            return _Receipt(self._recorder, SavedTensor(blocks[0], self._recorder.now), twin)

        def unpack(packed: Any) -> Tensor:
            return packed.redeem() if isinstance(packed, _Receipt) else packed

        return saved_tensors_hooks(pack, unpack)


class _Receipt:
    """Stands for a saved tensor in a survey, and notes when autograd needs it and lets it go."""

    def __init__(self, recorder: TraceRecorder, saved: SavedTensor, twin: Tensor) -> None:
        self._recorder, self._saved, self._twin = recorder, saved, twin
        recorder.saves.append(saved)
        for block in recorder.blocks_of(self._twin):
            block.size, block.role = 0, "stand-in"

    def redeem(self) -> Tensor:
        if self._saved.needed is None:
            self._saved.needed = self._recorder.now
        return self._twin

    def __del__(self) -> None:
        self._saved.released = self._recorder.now


class _TracedLink(Offloader):
    def __init__(self, recorder: TraceRecorder) -> None:
        self._recorder = recorder

    def supports(self, device: torch.device) -> bool:
        return True

    def to_host(self, data: Tensor) -> Any:
        parked = data.clone()
        self._recorder.label(parked, "offloaded")
        return parked

    def to_device(self, parked: Any, device: torch.device) -> Tensor:
        fetched = parked.clone()
        self._recorder.label(fetched, "cached")
        return fetched


def _extra_of(first: Trace, steady: Trace) -> int:
    """The optimizer has no state until the first step ends."""
    held = first.curve(block for block in first.device_blocks if block.role != "updater_state")
    return max(0, int(held.max() - steady.held.max()))


@contextlib.contextmanager
def _mapping_weight_files(recorder: TraceRecorder) -> Iterator[None]:
    """Pretrained weights are mapped and never read."""
    load: Any = torch.load

    def mapped(file: Any, *args: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            with contextlib.suppress(RuntimeError):  # a file of the format before torch 1.6
                loaded = load(file, *args, **{**options, "mmap": True})
                if not options.get("mmap"):  # a task will read all of it into RAM
                    recorder.label(loaded, "working_fixed")
                return loaded
        return load(file, *args, **options)

    # transformers would convert weights on other threads, where nothing is intercepted.
    with patch("torch.load", mapped), _variable("HF_DEACTIVATE_ASYNC_LOAD", "1"):
        yield


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """patch.dict reads every variable, which would tie a stored estimate to them all."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before
