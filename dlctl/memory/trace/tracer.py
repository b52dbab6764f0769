"""This module traces a run's step at any batch size and with any cache settings."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dlctl import torch_compat
from dlctl.memory.cuda.emulation import emulating_cuda
from dlctl.memory.messages import StepMode
from dlctl.memory.ops.dispatch import paused
from dlctl.memory.ops.signature import TensorMeta, is_dense
from dlctl.memory.trace.fsdp_support import checking_gathered_weights, tracing_dtensors
from dlctl.memory.trace.recorder import TraceRecorder
from dlctl.memory.trace.sample_batches import SampleBatches, SkippedBatchError
from dlctl.memory.trace.shape_executor import ShapeExecutor
from dlctl.memory.trace.step_trace import HOST_ROLES, UPDATE, Block, SavedTensor, Trace
from dlctl.memory.trace.unbacked_tensor import Taint, add_taint, taint_of, unbacked_tensor
from dlctl.memory.trace.weight_files import mapping_weight_files
from dlctl.memory.trace.workload import Workload
from dlctl.model.activations.offload import Offloader, using_offloader
from dlctl.model.activations.policy import cached_units, temporary_cache_settings
from dlctl.model.rows import local_part
from dlctl.spec.run.activations import CacheMode, CacheSettings
from dlctl.spec.run.config import RunConfig

COMPUTED_BYTES = 24 << 20
"""How many bytes may really be computed while the model is built, and in each forward pass."""
_MOST_SKIPS = 8


class Tracer:
    """This class builds the model once, and records its steps.

    By default the model's weights are unbacked. With `real`, they exist and every operator runs.
    """

    def __init__(
        self,
        config: RunConfig,
        mode: StepMode,
        device: str,
        shards: int | None = None,
        *,
        real: bool = False,
    ) -> None:
        self.device = device
        self.real = real
        self._is_sharded = bool(shards)
        self._executor = ShapeExecutor()
        executor = checking_gathered_weights(self._executor) if shards else self._executor
        self._recorder = TraceRecorder(None if real else executor)
        self._has_stepped = False
        self.offloads_state = bool(shards and config.sharding.offload and device == "cuda")
        kernel_device = "cuda" if device == "cuda" else None
        with self.tracing(), mapping_weight_files(self._recorder):
            self.workload = Workload(config, mode, torch.device("cpu"), kernel_device, shards)
        self.building_bytes = self._recorder.end(0).resident_peak_bytes()
        if shards and config.pretrained:  # A worker reads only its own rows, from mapped files.
            self.building_bytes = 0
        self.model = self.workload.model
        self._recorder.names = {module: name for name, module in self.model.named_modules()}

    @property
    def guesses(self) -> list[str]:
        return list(self._executor.guesses)

    def trace(
        self,
        samples: SampleBatches,
        batch_size: int,
        cache: CacheSettings,
        *,
        track_saves: bool = False,
    ) -> Trace:
        """Trace one step in the steady state, which is after the optimizer has made its state.

        With `track_saves`, autograd holds no activations, and the trace lists the tensors that it
        would save. The planner needs that list.
        """
        with self.tracing(), temporary_cache_settings(self.model, cache):
            batch = self._batch(samples, batch_size)
            self.workload.prepare(batch, read=lambda value: 1.0)
            modes = [mode for _, mode in cached_units(self.model)]
            first = None
            if not self._has_stepped or (CacheMode.NONE in modes and self.workload.training):
                first = self._step(batch, batch_size)
                gc.collect(1)
                self._has_stepped = True
            with self._tracking_saves() if track_saves else contextlib.nullcontext():
                trace = self._step(batch, batch_size)
            del batch
        if first and not track_saves:
            trace.first_step_extra = _first_step_extra(first, trace)
        return self._with_workspace(trace)

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        """Trace one batch of evaluation, on top of the state that training steps have left."""
        with self.tracing():
            batch = self._batch(samples, batch_size)
            self._begin()
            outputs = self.workload.evaluate(batch)
            trace = self._recorder.end(batch_size)
            del batch
        trace.outputs = outputs
        return self._with_workspace(trace)

    def shaped_parameters(self) -> list[torch.nn.Parameter]:
        """Return the model's parameters, except for those of lazy layers that never ran."""
        return [parameter for _, parameter in self._tensors_by_layer("parameters")]

    def _batch(self, samples: SampleBatches, size: int) -> Any:
        with self._recorder.ignoring_new_blocks():  # the data set's own tensors do not count
            batch = self.workload.model_inputs(samples.batch(size))
        self._recorder.label(batch, "batch", "")
        return batch

    def _with_workspace(self, trace: Trace) -> Trace:
        if self.device == "cuda" and not self.real:
            trace.use_cuda_workspaces()
        return trace

    def _step(self, batch: Any, size: int) -> Trace:
        for _ in range(_MOST_SKIPS):  # a step function may skip by a counter, or at random
            self._begin()
            if self.workload.step(batch, size, self._before_update):
                self._label_state()
                trace = self._recorder.end(size)
                if self.offloads_state:
                    _move_update_to_host(trace)
                return trace
        raise SkippedBatchError("the step returned None for every batch that was tried")

    def _begin(self) -> None:
        self._label_state()
        self._recorder.begin()
        self._executor.set_compute_budget(COMPUTED_BYTES)

    def _before_update(self) -> None:
        self._recorder.phase = UPDATE
        self._executor.set_compute_budget(0)
        role = "offloaded" if self.offloads_state else "parameter_gradients"
        for layer, parameter in self._tensors_by_layer("parameters"):
            self._recorder.label(parameter.grad, role, layer)

    def _label_state(self) -> None:
        engine = self.workload.engine
        state = getattr(engine.optimizer, "state", {}) if engine else {}
        for layer, buffer in self._tensors_by_layer("buffers"):
            self._recorder.label(buffer, "working_fixed", layer)
        roles = HOST_ROLES if self.offloads_state else ("parameters", "updater_state")
        for layer, parameter in self._tensors_by_layer("parameters"):
            self._recorder.label(parameter, roles[0], layer)
            self._recorder.label(state.get(parameter), roles[1], layer)
            if not self.real:
                add_taint(local_part(parameter), Taint.UNBACKED)

    def _tensors_by_layer(self, kind: str) -> Iterator[tuple[str, Any]]:
        for name, tensor in getattr(self.model, f"named_{kind}")():
            if not torch.nn.parameter.is_lazy(tensor):
                yield name.rpartition(".")[0], tensor

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter this around any user code that touches the model, whose tensors may be unbacked."""
        self._executor.set_compute_budget(COMPUTED_BYTES)
        random_state = torch.get_rng_state

        def counted_random_state() -> Tensor:
            # torch.utils.checkpoint saves an RNG state for each call. No operator makes it, so the
            # function is patched to let the recorder see it.
            state = random_state()
            self._recorder.label(state, "cached_fixed" if self.device == "cpu" else "offloaded")
            return state

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(patch("torch.get_rng_state", counted_random_state))
            if self._is_sharded:
                stack.enter_context(tracing_dtensors())
            if not self.real:
                stack.enter_context(self._executor.guarding_reads())
            if self.device == "cuda":
                stack.enter_context(using_offloader(_TracedOffloader(self._recorder)))
                stack.enter_context(emulating_cuda(real=self.real))
            stack.enter_context(self._recorder.recording())
            yield

    def _tracking_saves(self) -> saved_tensors_hooks:
        copies: dict[Any, Tensor] = {}  # every block saves the same rotary table, or mask

        def substitute_for(tensor: Tensor, block: Block) -> Tensor:
            if taint_of(tensor) is Taint.UNBACKED:
                return unbacked_tensor(TensorMeta.of(tensor))
            key = block, tensor._version, tensor.storage_offset(), TensorMeta.of(tensor)
            if key not in copies:
                copies[key] = tensor.detach().clone()
                add_taint(copies[key], taint_of(tensor))
            return copies[key]

        def pack(tensor: Tensor) -> Any:
            blocks = self._recorder.blocks_of(tensor) if is_dense(tensor) else []
            is_weight = isinstance(torch_compat.view_base(tensor), torch.nn.Parameter)
            if not blocks or blocks[0].allocated_at < 0 or is_weight:
                return tensor.detach()
            with paused():
                substitute = substitute_for(tensor, blocks[0])
            return _TrackedSave(
                self._recorder, SavedTensor(blocks[0], self._recorder.now), substitute
            )

        def unpack(packed: Any) -> Tensor:
            return packed.unpack() if isinstance(packed, _TrackedSave) else packed

        return saved_tensors_hooks(pack, unpack)


class _TrackedSave:
    """This replaces a saved tensor, and records when autograd needs it and releases it."""

    def __init__(self, recorder: TraceRecorder, saved: SavedTensor, substitute: Tensor) -> None:
        self._recorder, self._saved, self._substitute = recorder, saved, substitute
        recorder.saves.append(saved)
        for block in recorder.blocks_of(self._substitute):
            block.size, block.role = 0, "substitute"

    def unpack(self) -> Tensor:
        if self._saved.needed is None:
            self._saved.needed = self._recorder.now
        return self._substitute

    def __del__(self) -> None:
        self._saved.released = self._recorder.now


class _TracedOffloader(Offloader):
    """This emulates activation offloading with copies on the CPU."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self._recorder = recorder

    def supports(self, device: torch.device) -> bool:
        return True

    def to_host(self, data: Tensor) -> Any:
        offloaded = data.clone()
        self._recorder.label(offloaded, "offloaded")
        return offloaded

    def to_device(self, offloaded: Any, device: torch.device) -> Tensor:
        fetched = offloaded.clone()
        self._recorder.label(fetched, "cached")
        return fetched


def _move_update_to_host(trace: Trace) -> None:
    """The optimizer runs where offloaded weights are, so its temporaries are in RAM too."""
    start = next((n for n, each in enumerate(trace.operators) if each.phase == UPDATE), math.inf)
    for block in trace.blocks:
        if block.role is None and block.allocated_at >= start:
            block.role = "offloaded_state"


def _first_step_extra(first: Trace, steady: Trace) -> int:
    """Return how much more the first step holds. It has no optimizer state until it ends."""
    held = first.curve(block for block in first.device_blocks if block.role != "updater_state")
    return max(0, int(held.max() - steady.live_bytes.max()))
