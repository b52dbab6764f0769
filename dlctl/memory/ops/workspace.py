"""The memory that a CPU kernel allocates and frees inside itself.

It depends on the processor and the build of torch, so it is measured: the real kernel runs once on
zeros. A large call runs with two small numbers of rows, and each allocation is extended in a line.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from dlctl.memory.ops.cpu_allocations import record_allocations
from dlctl.memory.ops.flops import flops
from dlctl.memory.ops.shape_inference import lstm_workspace_bytes
from dlctl.memory.ops.signature import OpSignature, TensorMeta, metas_in, signature_of

_WHOLE_BYTES, _WHOLE_FLOPS = 8 << 20, 1e9
_SHRUNK_BYTES, _SHRUNK_FLOPS = 80 << 20, 3e10
_HALF_PRECISION_SLOWDOWN = 30
_ROWLESS_ARGUMENTS = ("weight", "bias", "running_", "save_", "norm_", "ffn_", "qkv_", "proj_")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_UNFOLDING = ("conv", "rnn", "attention", "transformer")


@functools.cache
def workspace_bound(kernel: OpSignature) -> int:
    """More than the kernel can need."""
    if _needs_none(kernel):
        return 0
    if any(word in kernel.name for word in _UNFOLDING):
        return 1 << 60
    return 4 * sum(8 * x.elements for x in _operands(kernel)) + (1 << 16)


@functools.cache
def workspace_bytes(kernel: OpSignature) -> int:
    if _needs_none(kernel):
        return 0
    changes = _measure(kernel) if _within(kernel, 1, _WHOLE_BYTES, _WHOLE_FLOPS) else None
    if changes is None:
        changes = _extended(kernel)
    if changes is None and _within(kernel, 1, _SHRUNK_BYTES, _SHRUNK_FLOPS):
        changes = _measure(kernel)
    if changes is None:
        return _rule_of_thumb(kernel)
    return max(accumulate(changes, initial=0)) - sum(changes)


def _needs_none(kernel: OpSignature) -> bool:
    if not kernel.inputs or kernel.name.startswith(("_foreach", "_fused", "new_", "copy_")):
        return True
    if kernel.name in _PRODUCTS:
        matrices = kernel.inputs[-2:]
        return all(x.dtype.itemsize >= 4 and sorted(x.strides[-2:])[0] == 1 for x in matrices)
    simple = torch.Tag.pointwise in kernel.op.tags or kernel.name.endswith(("_like", "_to_copy"))
    return simple and len({x.dtype for x in kernel.inputs}) == 1 and _keeps_dtype(kernel)


def _keeps_dtype(kernel: OpSignature) -> bool:
    """Arithmetic that turns integers into floats converts its input first."""
    return kernel.inputs[0].dtype.is_floating_point or kernel.name == "_to_copy"


def _operands(kernel: OpSignature) -> list[TensorMeta]:
    return [*kernel.inputs, *metas_in(kernel.results)]


def _within(kernel: OpSignature, share: float, most_bytes: int, most_flops: float) -> bool:
    slow = kernel.inputs[0].dtype in (torch.bfloat16, torch.float16)
    work = flops(kernel) * (_HALF_PRECISION_SLOWDOWN if slow else 1)
    size = sum(x.elements * x.dtype.itemsize for x in _operands(kernel))
    return size * share <= most_bytes and work * share <= most_flops


@functools.cache
def _measure(kernel: OpSignature) -> list[int] | None:
    def zeros(layout: TensorMeta) -> torch.Tensor:
        flat = torch.zeros(layout.nbytes // layout.dtype.itemsize, dtype=layout.dtype)
        return flat.as_strided(layout.shape, layout.strides)

    args, kwargs = kernel.arguments(zeros)
    if kernel.name == "mkldnn_rnn_layer_backward":
        # oneDNN does not check the workspace's size, and would write past one that is too small.
        args = (*args[:-1], torch.zeros(2 * len(args[-1]), dtype=torch.uint8))
    # oneDNN's LSTM makes its workspace only where gradients are on.
    training = kernel.name == "mkldnn_rnn_layer" and kernel.args[-1]
    try:
        with torch.set_grad_enabled(training), record_allocations() as heard:
            results = kernel.op(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    del results
    return heard.changes


def _extended(kernel: OpSignature) -> list[int] | None:
    rowed = [x for name, x in _named(kernel) if isinstance(x, TensorMeta) and _has_rows(name)]
    if not rowed:
        return None
    lead = rowed[0] if "rnn" in kernel.name else max(rowed, key=lambda x: x.elements)
    for axis in _row_axes(kernel, lead):
        rows, few = lead.shape[axis], _fewest_rows(kernel)
        if rows <= few + 1 or not _within(kernel, (few + 1) / rows, _SHRUNK_BYTES, _SHRUNK_FLOPS):
            continue
        small, larger = (_with_rows(kernel, axis, rows, count) for count in (few, few + 1))
        if sum(x.nbytes for x in larger.inputs) > _SHRUNK_BYTES:
            continue
        first, second = _measure(small), _measure(larger)
        if first is None or second is None:
            continue
        if len(first) != len(second):
            return [size * rows // (few + 1) for size in second]
        return [a + (b - a) * (rows - few) for a, b in zip(first, second, strict=True)]
    return None


def _row_axes(kernel: OpSignature, lead: TensorMeta) -> Sequence[int]:
    """Kernels trust their callers: fewer heads than key heads, for one, would crash attention."""
    if "rnn" in kernel.name:
        return [-2]
    any_axis = torch.Tag.pointwise in kernel.op.tags or _is_reduction(kernel)
    return range(len(lead.shape))[: None if any_axis or "softmax" in kernel.name else 1]


def _is_reduction(kernel: OpSignature) -> bool:
    """Go by the `keepdim` argument, as older releases have no tag for reductions."""
    schemas = torch._C._jit_get_schemas_for_operator(kernel.op._schema.name)
    return any(argument.name == "keepdim" for each in schemas for argument in each.arguments)


def _fewest_rows(kernel: OpSignature) -> int:
    """torch gives a 1×1 convolution to another library below 16 rows."""
    if not kernel.name.startswith("convolution"):
        return 2
    image, weight = kernel.inputs[kernel.name.endswith("backward") :][:2]
    return 16 if set(weight.shape[2:]) == {1} and image.shape[0] >= 16 else 2


def _named(kernel: OpSignature) -> list[tuple[str, Any]]:
    names = (argument.name for argument in kernel.op._schema.arguments)
    return list(zip(names, kernel.args, strict=False))


def _has_rows(argument: str) -> bool:
    return not argument.startswith(_ROWLESS_ARGUMENTS)


def _with_rows(kernel: OpSignature, axis: int, rows: int, count: int) -> OpSignature:
    def shrink(name: str, value: Any) -> Any:
        if name == "workspace":
            sequence = shrink("input", kernel.inputs[0])
            size = lstm_workspace_bytes(sequence, kernel.inputs[2].shape[1])
            return TensorMeta((size,), (1,), torch.uint8)
        if not isinstance(value, TensorMeta):
            if name in ("input_size", "input_sizes") and value[axis] == rows:
                return (*value[:axis], count, *value[axis + 1 :])
            return count if (name, value, axis) == ("N", rows, 0) else value
        if not _has_rows(name) or value.shape[axis:][:1] != (rows,):
            return value
        shape, step = list(value.shape), value.strides[axis]
        shape[axis] = count
        strides = [-(-s * count // rows) if s > step > 0 else s for s in value.strides]
        return TensorMeta(tuple(shape), tuple(strides), value.dtype)

    args = tuple(shrink(name, value) for name, value in _named(kernel))
    return signature_of(kernel.op, args, {name: shrink(name, v) for name, v in kernel.kwargs})


def _rule_of_thumb(kernel: OpSignature) -> int:
    """For calls too large to run in any form. oneDNN works on reordered copies."""
    sizes = [x.nbytes for x in kernel.inputs]
    if kernel.name == "convolution":
        return max(sum(sizes), kernel.results.nbytes)
    if kernel.name == "convolution_backward":
        return sum(sizes)
    return sizes[1] if kernel.name == "native_batch_norm_backward" else 0
