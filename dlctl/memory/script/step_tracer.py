"""This module records a script's steps. Each ends when its optimizer has updated the weights."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dlctl.memory.cuda.emulation import emulating_cuda
from dlctl.memory.trace.fsdp_support import tracing_dtensors
from dlctl.memory.trace.process_baseline import ProcessBaseline, ProcessGrowth
from dlctl.memory.trace.recorder import TraceRecorder
from dlctl.memory.trace.shape_executor import ShapeExecutor
from dlctl.memory.trace.step_trace import BACKWARD, UPDATE, Block, Trace
from dlctl.memory.trace.tracer import COMPUTED_BYTES
from dlctl.memory.trace.unbacked_tensor import UntraceableError
from dlctl.memory.trace.weight_files import mapping_weight_files
from dlctl.model.batches import tensors_in

STEPS = 3
"""DDP rebuilds its buckets in the second step, so the third is the first that repeats."""
_MOST_STEPS = 40
_MOST_OPERATORS = 1_000_000


class StepTracer:
    """Traces whatever runs inside `tracing`, and calls `on_done` once it has enough steps."""

    def __init__(self, device: str, on_done: Callable[[], None]) -> None:
        self.device = device
        self.traces: list[Trace] = []
        self.building: Trace | None = None
        """What ran before the first forward pass."""
        self.model: nn.Module = nn.ModuleDict()
        """The script's model, or a container of all its models."""
        self.batch_size = 0
        self.executor = ShapeExecutor()
        self.baseline = ProcessBaseline(without=ProcessGrowth())
        self._recorder = TraceRecorder(self.executor)
        self._on_done = on_done
        self._depth = 0
        self._optimizers: list[Optimizer] = []
        self._updates: Counter[Optimizer] = Counter()
        self._data_blocks: set[Block] = set()
        self._gpu_blocks: set[Block] = set()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.executor.set_compute_budget(COMPUTED_BYTES)
        self.executor.may_guess = True
        wrap = DistributedDataParallel.__init__

        @functools.wraps(wrap)
        def wrap_and_label(*args: Any, **kwargs: Any) -> None:
            before = set(self._recorder.live_blocks())
            wrap(*args, **kwargs)
            self._gpu_blocks |= set(self._recorder.live_blocks()) - before

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(tracing_dtensors())
            stack.enter_context(self.executor.guarding_reads())
            if self.device == "cuda":
                stack.enter_context(emulating_cuda(real=False))
            stack.enter_context(patch.object(DistributedDataParallel, "__init__", wrap_and_label))
            # A scaler would take the guessed gradients for infinite, and skip every step.
            stack.enter_context(patch.object(torch.amp.GradScaler, "_maybe_opt_step", _always_step))
            stack.enter_context(mapping_weight_files(self._recorder))
            stack.enter_context(module_hooks.register_module_forward_pre_hook(self._enter))
            leaving = module_hooks.register_module_forward_hook(self._leave, always_call=True)
            stack.enter_context(leaving)
            stack.enter_context(register_optimizer_step_post_hook(self._after_update))
            stack.enter_context(self._recorder.recording())
            yield

    def on_gpu(self, tensor: Tensor) -> Tensor:
        """Note that the script has put this tensor on its GPU. A slice of its data is copied."""
        blocks = set(self._recorder.blocks_of(tensor))
        is_slice = sum(block.size for block in blocks) > tensor.nbytes and not tensor.requires_grad
        if is_slice and blocks.isdisjoint(self._gpu_blocks) and not self._depth:
            tensor = tensor.clone()
        self._gpu_blocks.update(self._recorder.blocks_of(tensor))
        return tensor

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._recorder.now > _MOST_OPERATORS:
            raise UntraceableError(
                "has run a million operators without a step of a torch optimizer"
            )
        # A module without weights may be a transform that loads the data.
        if not self._depth and next(module.parameters(), None) is None:
            return
        if not self._depth:
            self.executor.set_compute_budget(COMPUTED_BYTES)
            if self.building is None:
                self.building = self._recorder.end(0)
                self._data_blocks = set(self._recorder.live_blocks())
                self._recorder.begin()
        if not self.batch_size:
            self.batch_size = next((len(each) for each in tensors_in(args) if each.ndim), 0)
        self._depth += 1
        self.executor.may_guess = False

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._depth = max(0, self._depth - 1)
        self.executor.may_guess = not self._depth

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        """End a trace. With several optimizers, as in a GAN, each must have had its turn."""
        self._updates[optimizer] += 1
        if not self._recorder.now:  # this optimizer only wraps the one that has just stepped
            return
        self._find_models()
        self._label_state()
        trace = self._recorder.end(self.batch_size or 1)
        for operator in reversed(trace.operators):  # Lightning runs a whole step inside `step`.
            if operator.phase == BACKWARD:
                break
            operator.phase = UPDATE
        self.traces.append(trace)
        self.batch_size = 0
        if len(self.traces) >= STEPS and not (idle := self._idle_optimizers()):
            self._on_done()
        if len(self.traces) >= _MOST_STEPS:
            name = type(idle[0]).__name__
            raise UntraceableError(f"has taken {_MOST_STEPS} steps without two of its {name}")
        self._recorder.begin()

    def _idle_optimizers(self) -> list[Optimizer]:
        """Return the optimizers that have not stepped twice. One may wrap another."""
        steady = [each for each, count in self._updates.items() if count >= 2]
        updated = {weight for each in steady for weight in _weights_of(each)}
        return [each for each in self._optimizers if updated.isdisjoint(_weights_of(each))]

    def _find_models(self) -> None:
        """Find the optimizers, and the modules with weights that no other contains."""
        self.model, self._recorder.names = nn.ModuleDict(), {}
        objects = gc.get_objects()
        optimizers = (each for each in objects if issubclass(type(each), Optimizer))
        self._optimizers = [each for each in optimizers if "state" in vars(each)]
        modules = [each for each in objects if issubclass(type(each), nn.Module)]
        modules = [each for each in modules if "_modules" in vars(each)]
        children = {child for module in modules for child in module.children()}
        roots = [_unwrapped(module) for module in modules if module not in children]
        sizes = {root: sum(each.numel() for each in _shaped(root.parameters())) for root in roots}
        ordered = sorted((root for root in sizes if sizes[root]), key=lambda root: -sizes[root])
        named = {f"model{number}": root for number, root in enumerate(ordered)}
        self.model = ordered[0] if len(ordered) == 1 else nn.ModuleDict(named)
        self._recorder.names = {module: name for name, module in self.model.named_modules()}

    def _label_state(self) -> None:
        label = self._recorder.label
        layers = {each: name.rpartition(".")[0] for name, each in self.model.named_parameters()}
        for name, buffer in self.model.named_buffers():
            label(list(_shaped([buffer])), "working_fixed", name.rpartition(".")[0])
        trained = [weight for each in self._optimizers for weight in _weights_of(each)]
        for parameter in _shaped([*layers, *trained]):
            layer = layers.get(parameter, "")
            label(parameter, "parameters", layer)
            label(parameter.grad, "parameter_gradients", layer)
            label([each.state.get(parameter) for each in self._optimizers], "updater_state", layer)
        if self.device == "cuda":
            for block in self._data_blocks - self._gpu_blocks:
                block.role = block.role or "offloaded_state"


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _shaped(tensors: Any) -> Iterator[Any]:
    return (each for each in tensors if not nn.parameter.is_lazy(each) and not each.is_meta)


def _unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
        module = next(module.children())
    return module


def _always_step(scaler: Any, optimizer: Optimizer, state: Any, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)
