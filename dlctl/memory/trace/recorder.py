"""This module records each operator, each allocation and free, and the layer that caused them."""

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
from dlctl.memory.trace.fsdp_support import observing_resizes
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
from dlctl.model.rows import is_sharded, local_part

Executor = Callable[[OpSignature | None, Any, Any, Any, list[Tensor]], Any]


class TraceRecorder:
    """This class builds a `Trace` from the operators that run while it is recording.

    Without an `executor`, operators really run, and their workspaces are measured as they do.
    """

    def __init__(self, executor: Executor | None) -> None:
        self.phase = FORWARD
        self.names: dict[nn.Module, str] = {}
        self._executor = executor
        self._live: dict[int, tuple[Block, Any]] = {}
        self._serials = itertools.count()
        self.begin()

    def begin(self) -> None:
        """Start a new step. Only the blocks that are still live are carried over."""
        self.phase = FORWARD
        self.saves: list[SavedTensor] = []
        self._operators: list[Operator] = []
        self._blocks = [block for block, _ in self._live.values()]
        for block in self._blocks:
            block.allocated_at = block.last_read = -1
        self._calls: list[ModuleCall] = []
        self._call_stack: list[ModuleCall] = []
        self._ticks = itertools.count()
        self._summed_into: dict[Block, int] = {}
        # Autograd numbers its nodes in order of creation, so a node's number identifies its layer.
        self._node_numbers, self._node_layers = [-1], [""]

    def end(self, batch_size: int) -> Trace:
        """Return the trace of the step since `begin`."""
        copies = {block: copy.copy(block) for block in self._blocks}
        for block, _ in self._live.values():
            copies[block].freed_at = self.now
        for block, at in self._summed_into.items():
            if block.freed_at == at + 1:
                copies[block].freed_at = at
        saves = [SavedTensor(copies[s.block], s.at, s.needed, s.released) for s in self.saves]
        blocks = [block for block in copies.values() if block.size]
        return Trace(batch_size, [*self._operators], blocks, [*self._calls], saves)

    @property
    def now(self) -> int:
        return len(self._operators)

    def live_blocks(self) -> list[Block]:
        return [block for block, _ in self._live.values()]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            module_hooks.register_module_forward_pre_hook(self._enter),
            module_hooks.register_module_forward_hook(self._leave, always_call=True),
            observing_resizes(self._on_resize),
            intercepting(self._on_operator),
        ):
            yield

    def blocks_of(self, tensor: Tensor, layer: str | None = None) -> list[Block]:
        """Return the blocks behind a tensor, and start to track any that are new.

        A storage that no operator made, such as a numpy array's, is allocated when it is first
        seen.
        """
        if is_sharded(tensor):
            return self.blocks_of(local_part(tensor), layer)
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
            self._live[key] = block, weakref.ref(storage, lambda _: self._on_free(key))
            self._blocks.append(block)
        return [self._live[key][0]]

    @contextlib.contextmanager
    def ignoring_new_blocks(self) -> Iterator[None]:
        """Do not count the blocks that are first seen in this block, unless they are seen again."""
        before = set(self._live)
        yield
        for key in set(self._live) - before:
            self._live.pop(key)[0].size = 0

    def label(self, value: Any, role: str, layer: str | None = None) -> None:
        """Set the role, and optionally the layer, of the blocks of all tensors in `value`."""
        for tensor in tensors_in(value):
            for block in self.blocks_of(tensor):
                block.role = role
                block.layer = block.layer if layer is None else layer

    @property
    def _layer(self) -> str:
        return self._call_stack[-1].name if self._call_stack else ""

    def _on_free(self, key: int) -> None:
        block, _ = self._live.pop(key)
        block.freed_at = self.now

    def _on_resize(self, storage: Any, size: int) -> None:
        """End the storage's block and start another. FSDP2 does this to its gathered weights."""
        if storage._cdata in self._live:
            old, reference = self._live[storage._cdata]
            old.freed_at, old.role = self.now, old.role or "working_fixed"
            new = Block(size, self.now, old.layer, role=old.role, serial=next(self._serials))
            self._live[storage._cdata] = new, reference
            self._blocks.append(new)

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
            if not self._call_stack:
                layer = self._layer_of(node)
        for tensor in inputs:
            for block in self.blocks_of(tensor, layer):
                block.last_read = self.now
                block.is_external |= block.allocated_at == self.now
        signature = signature_of(op, args, kwargs) if all(map(is_dense, inputs)) else None
        if phase == BACKWARD and op is torch.ops.aten.add.Tensor and len(inputs) == 2:
            self._note_gradient_sum(inputs[0], inputs[1], number)
        if self._executor:
            result, workspace = self._executor(signature, op, args, kwargs, inputs), None
        else:
            result, workspace = _run_for_real(signature, op, args, kwargs)
        for tensor in flat_tensors([result]):
            for block in self.blocks_of(tensor, layer):
                if block.role is None and is_dense(tensor):
                    # The operator may have resized the storage.
                    least = unshrunk_bytes(signature) if signature else 0
                    block.size = max(block.size, tensor.untyped_storage().nbytes(), least)
        name = op.overloadpacket.__name__
        self._operators.append(Operator(name, phase, layer, number, signature, workspace))
        return result

    def _note_gradient_sum(self, total: Tensor, other: Tensor, node: int) -> None:
        """Record a sum of gradients that a real step would do in place.

        Autograd adds in place to a gradient that nothing else refers to. In a trace it never does,
        as it sees the recorder's reference to the storage. So if the old gradient is freed right
        after the sum, `end` lets the sum replace it.
        """
        if is_dense(total) and total._base is None and total.shape == other.shape:
            [block] = self.blocks_of(total)
            waited = (
                0 <= block.allocated_at < self.now
                and self._operators[block.allocated_at].node != node
            )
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
        parent = self._call_stack[-1] if self._call_stack else None
        call = ModuleCall(
            self.names[module], parent, range(now, now), range(saved, saved), range(tick, tick)
        )
        self._call_stack.append(call)
        self._note_node_number()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module not in self.names:
            return
        call = self._call_stack.pop()
        self._note_node_number()
        outputs = list(tensors_in(output))
        for tensor in outputs:
            for block in self.blocks_of(tensor):
                if block.role is None and block.allocated_at >= 0:
                    block.role = "output"
        if torch._C._current_autograd_node() is None:
            call.operators = range(call.operators.start, self.now)
            call.saves = range(call.saves.start, len(self.saves))
            call.order = range(call.order.start, next(self._ticks))
            call.has_graph = any(each.requires_grad for each in outputs) or not outputs
            call.output_bytes = sum(each.nbytes for each in outputs if is_dense(each))
            self._calls.append(call)

    def _note_node_number(self) -> None:
        self._node_numbers.append(torch.autograd._get_sequence_nr())
        self._node_layers.append(self._layer)


def _run_for_real(
    signature: OpSignature | None, op: Any, args: Any, kwargs: Any
) -> tuple[Any, int]:
    with record_allocations() as allocations:
        result = op(*args, **kwargs)
    fixed_shape = torch.Tag.dynamic_output_shape not in op.tags
    ordinary = all(map(is_dense, flat_tensors([result])))
    if signature and signature.results is None and fixed_shape and ordinary:
        signature.results = to_metas(result)
    return result, allocations.peak_bytes - max(0, sum(allocations.changes))
