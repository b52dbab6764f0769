"""Writes down each operator, each storage's birth and death, and the layer behind them."""

from __future__ import annotations

import bisect
import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from dlctl.memory.ops.cpu_allocations import record_allocations
from dlctl.memory.ops.dispatch import intercepting
from dlctl.memory.ops.shape_inference import unshrunk_bytes
from dlctl.memory.ops.signature import OpSignature, flat_tensors, is_dense, signature_of, to_metas
from dlctl.memory.trace.step_trace import (
    BACKWARD,
    FORWARD,
    RECOMPUTE,
    Block,
    ModuleCall,
    Operator,
    SavedTensor,
    Trace,
)
from dlctl.model.batches import tensors_in

Runner = Callable[[OpSignature | None, Any, Any, Any, list[Tensor]], Any]


class TraceRecorder:
    """With no `runner`, operators really run, and their scratch memory is measured as they do."""

    def __init__(self, runner: Runner | None) -> None:
        self.phase = FORWARD
        self.names: dict[nn.Module, str] = {}
        self._runner = runner
        self._live: dict[int, tuple[Block, Any]] = {}
        self._serials = itertools.count()
        self.begin()

    def begin(self) -> None:
        """Forget all but the blocks that are still held."""
        self.phase = FORWARD
        self.saves: list[SavedTensor] = []
        self._operators: list[Operator] = []
        self._blocks = [block for block, _ in self._live.values()]
        for block in self._blocks:
            block.born = block.last_read = -1
        self._visits: list[ModuleCall] = []
        self._open: list[ModuleCall] = []
        self._ticks = itertools.count()
        self._summed_into: dict[Block, int] = {}
        # Autograd numbers its nodes as it makes them, which leads from a node to its layer.
        self._node_numbers, self._node_layers = [-1], [""]

    def end(self, batch_size: int) -> Trace:
        twins = {block: copy.copy(block) for block in self._blocks}
        for block, _ in self._live.values():
            twins[block].died = self.now
        for block, at in self._summed_into.items():
            if block.died == at + 1:
                twins[block].died = at
        saves = [SavedTensor(twins[s.block], s.at, s.needed, s.released) for s in self.saves]
        blocks = [block for block in twins.values() if block.size]
        return Trace(batch_size, [*self._operators], blocks, [*self._visits], saves)

    @property
    def now(self) -> int:
        return len(self._operators)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            module_hooks.register_module_forward_pre_hook(self._enter),
            module_hooks.register_module_forward_hook(self._leave, always_call=True),
            intercepting(self._on_operator),
        ):
            yield

    def blocks_of(self, tensor: Tensor, layer: str | None = None) -> list[Block]:
        """A storage that was made with no operator, as from numpy, is born when first seen."""
        if tensor.is_sparse:
            return self.blocks_of(tensor._indices(), layer) + self.blocks_of(
                tensor._values(), layer
            )
        if tensor.is_meta or not torch._C._has_storage(tensor):
            return []
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._live:
            layer = self._layer if layer is None else layer
            block = Block(storage.nbytes(), self.now, layer, serial=next(self._serials))
            self._live[key] = block, weakref.ref(storage, lambda _: self._on_death(key))
            self._blocks.append(block)
        return [self._live[key][0]]

    @contextlib.contextmanager
    def overlooking(self) -> Iterator[None]:
        """What is first seen inside is not counted, unless it is seen again."""
        before = set(self._live)
        yield
        for key in set(self._live) - before:
            self._live.pop(key)[0].size = 0

    def label(self, value: Any, role: str, layer: str | None = None) -> None:
        for tensor in tensors_in(value):
            for block in self.blocks_of(tensor):
                block.role = role
                block.layer = block.layer if layer is None else layer

    @property
    def _layer(self) -> str:
        return self._open[-1].name if self._open else ""

    def _on_death(self, key: int) -> None:
        block, _ = self._live.pop(key)
        block.died = self.now

    def _on_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = flat_tensors((*args, *kwargs.values()))
        device = kwargs.get("device") or (inputs[0].device if inputs else None)
        if device is not None and device.type == "meta":
            return op(*args, **kwargs)
        if device is not None and device.type != "cpu":
            kwargs["device"] = torch.device("cpu")
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

        phase, layer, number = self.phase, self._layer, -1
        if (node := torch._C._current_autograd_node()) is not None:
            phase, number = RECOMPUTE if torch.is_grad_enabled() else BACKWARD, node._sequence_nr()
            if not self._open:
                layer = self._layer_of(node)
        for tensor in inputs:
            for block in self.blocks_of(tensor, layer):
                block.last_read = self.now
                block.is_foreign |= block.born == self.now
        kernel = signature_of(op, args, kwargs) if all(map(is_dense, inputs)) else None
        if phase == BACKWARD and op is torch.ops.aten.add.Tensor and len(inputs) == 2:
            self._note_gradient_sum(inputs[0], inputs[1], number)
        if self._runner:
            result, scratch = self._runner(kernel, op, args, kwargs, inputs), None
        else:
            result, scratch = _run_for_real(kernel, op, args, kwargs)
        for tensor in flat_tensors([result]):
            for block in self.blocks_of(tensor, layer):
                if block.role is None and is_dense(tensor):
                    # It may have been resized.
                    least = unshrunk_bytes(kernel) if kernel else 0
                    block.size = max(block.size, tensor.untyped_storage().nbytes(), least)
        name = op.overloadpacket.__name__
        self._operators.append(Operator(name, phase, layer, number, kernel, scratch))
        return result

    def _note_gradient_sum(self, total: Tensor, other: Tensor, node: int) -> None:
        """Autograd adds in place to a gradient that nothing else holds. Here it never does, as
        it sees our hold on the storage. So the sum takes the place of one that dies at once."""
        if is_dense(total) and total._base is None and total.shape == other.shape:
            [block] = self.blocks_of(total)
            waited = 0 <= block.born < self.now and self._operators[block.born].node != node
            if waited and block.size == total.nbytes and block not in self.blocks_of(other):
                self._summed_into[block] = self.now

    def _layer_of(self, node: Any) -> str:
        if hasattr(node, "variable"):  # the node that adds to a parameter's gradient
            return next((block.layer for block in self.blocks_of(node.variable)), "")
        return self._node_layers[bisect.bisect_right(self._node_numbers, node._sequence_nr()) - 1]

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module not in self.names:
            return
        now, saved, tick = self.now, len(self.saves), next(self._ticks)
        parent = self._open[-1] if self._open else None
        visit = ModuleCall(
            self.names[module], parent, range(now, now), range(saved, saved), range(tick, tick)
        )
        self._open.append(visit)
        self._note_node_number()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module not in self.names:
            return
        visit = self._open.pop()
        self._note_node_number()
        outputs = list(tensors_in(output))
        for tensor in outputs:
            for block in self.blocks_of(tensor):
                if block.role is None and block.born >= 0:
                    block.role = "output"
        if torch._C._current_autograd_node() is None:
            visit.operators = range(visit.operators.start, self.now)
            visit.saves = range(visit.saves.start, len(self.saves))
            visit.order = range(visit.order.start, next(self._ticks))
            visit.has_graph = any(each.requires_grad for each in outputs) or not outputs
            visit.output_bytes = sum(each.nbytes for each in outputs if is_dense(each))
            self._visits.append(visit)

    def _note_node_number(self) -> None:
        self._node_numbers.append(torch.autograd._get_sequence_nr())
        self._node_layers.append(self._layer)


def _run_for_real(kernel: OpSignature | None, op: Any, args: Any, kwargs: Any) -> tuple[Any, int]:
    with record_allocations() as heard:
        result = op(*args, **kwargs)
    fixed_shape = torch.Tag.dynamic_output_shape not in op.tags
    ordinary = all(map(is_dense, flat_tensors([result])))
    if kernel and kernel.results is None and fixed_shape and ordinary:
        kernel.results = to_metas(result)
    return result, heard.peak_bytes - max(0, sum(heard.changes))
