"""This module measures a CPU kernel's workspace, the memory that it allocates and frees inside.

The workspace depends on the processor and the build of torch, so the real kernel is run once on
zeros. A large call is run with two small numbers of rows instead, and the size of each allocation
is extrapolated linearly.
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

_FULL_SIZE_BYTES, _FULL_SIZE_FLOPS = 8 << 20, 1e9
_SHRUNK_BYTES, _SHRUNK_FLOPS = 80 << 20, 3e10
_HALF_PRECISION_SLOWDOWN = 30
_ROWLESS_ARGUMENTS = ("weight", "bias", "running_", "save_", "norm_", "ffn_", "qkv_", "proj_")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_UNFOLDING = ("conv", "rnn", "attention", "transformer")


@functools.cache
def workspace_bound(signature: OpSignature) -> int:
    """Return an upper bound on the workspace, without running the kernel."""
    if _needs_no_workspace(signature):
        return 0
    if any(word in signature.name for word in _UNFOLDING):
        return 1 << 60
    return 4 * sum(8 * x.elements for x in _operands(signature)) + (1 << 16)


@functools.cache
def workspace_bytes(signature: OpSignature) -> int:
    """Return the workspace's size, which may take running the kernel."""
    if _needs_no_workspace(signature):
        return 0
    changes = (
        _measure(signature) if _within(signature, 1, _FULL_SIZE_BYTES, _FULL_SIZE_FLOPS) else None
    )
    if changes is None:
        changes = _extrapolate(signature)
    if changes is None and _within(signature, 1, _SHRUNK_BYTES, _SHRUNK_FLOPS):
        changes = _measure(signature)
    if changes is None:
        return _approximate(signature)
    return max(accumulate(changes, initial=0)) - sum(changes)


def _needs_no_workspace(signature: OpSignature) -> bool:
    if not signature.inputs or signature.name.startswith(("_foreach", "_fused", "new_", "copy_")):
        return True
    if signature.name in _PRODUCTS:
        matrices = signature.inputs[-2:]
        return all(x.dtype.itemsize >= 4 and sorted(x.strides[-2:])[0] == 1 for x in matrices)
    simple = torch.Tag.pointwise in signature.op.tags or signature.name.endswith(
        ("_like", "_to_copy")
    )
    return simple and len({x.dtype for x in signature.inputs}) == 1 and _keeps_dtype(signature)


def _keeps_dtype(signature: OpSignature) -> bool:
    """Arithmetic that turns integers into floats converts its input first."""
    return signature.inputs[0].dtype.is_floating_point or signature.name == "_to_copy"


def _operands(signature: OpSignature) -> list[TensorMeta]:
    return [*signature.inputs, *metas_in(signature.results)]


def _within(signature: OpSignature, share: float, most_bytes: int, most_flops: float) -> bool:
    slow = signature.inputs[0].dtype in (torch.bfloat16, torch.float16)
    work = flops(signature) * (_HALF_PRECISION_SLOWDOWN if slow else 1)
    size = sum(x.elements * x.dtype.itemsize for x in _operands(signature))
    return size * share <= most_bytes and work * share <= most_flops


@functools.cache
def _measure(signature: OpSignature) -> list[int] | None:
    """Run the kernel on zeros. Return its allocations and frees, or None if it fails."""

    def zeros(meta: TensorMeta) -> torch.Tensor:
        flat = torch.zeros(meta.nbytes // meta.dtype.itemsize, dtype=meta.dtype)
        return flat.as_strided(meta.shape, meta.strides)

    args, kwargs = signature.arguments(zeros)
    if signature.name == "mkldnn_rnn_layer_backward":
        # oneDNN does not check the workspace's size, and would write past one that is too small.
        args = (*args[:-1], torch.zeros(2 * len(args[-1]), dtype=torch.uint8))
    # oneDNN's LSTM makes its workspace only if gradients are enabled.
    training = signature.name == "mkldnn_rnn_layer" and signature.args[-1]
    try:
        with torch.set_grad_enabled(training), record_allocations() as allocations:
            results = signature.op(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    del results
    return allocations.changes


def _extrapolate(signature: OpSignature) -> list[int] | None:
    batched = [x for name, x in _named(signature) if isinstance(x, TensorMeta) and _has_rows(name)]
    if not batched:
        return None
    largest = batched[0] if "rnn" in signature.name else max(batched, key=lambda x: x.elements)
    for axis in _row_axes(signature, largest):
        rows, few = largest.shape[axis], _fewest_rows(signature)
        if rows <= few + 1 or not _within(
            signature, (few + 1) / rows, _SHRUNK_BYTES, _SHRUNK_FLOPS
        ):
            continue
        small, larger = (_with_rows(signature, axis, rows, count) for count in (few, few + 1))
        if sum(x.nbytes for x in larger.inputs) > _SHRUNK_BYTES:
            continue
        first, second = _measure(small), _measure(larger)
        if first is None or second is None:
            continue
        if len(first) != len(second):
            return [size * rows // (few + 1) for size in second]
        return [a + (b - a) * (rows - few) for a, b in zip(first, second, strict=True)]
    return None


def _row_axes(signature: OpSignature, largest: TensorMeta) -> Sequence[int]:
    """Return the axes that are safe to shrink.

    Kernels do not check their arguments. For example, attention crashes on fewer heads than key
    heads.
    """
    if "rnn" in signature.name:
        return [-2]
    any_axis = torch.Tag.pointwise in signature.op.tags or _is_reduction(signature)
    return range(len(largest.shape))[: None if any_axis or "softmax" in signature.name else 1]


def _is_reduction(signature: OpSignature) -> bool:
    """Look for a `keepdim` argument, as older releases have no tag for reductions."""
    schemas = torch._C._jit_get_schemas_for_operator(signature.op._schema.name)
    return any(argument.name == "keepdim" for each in schemas for argument in each.arguments)


def _fewest_rows(signature: OpSignature) -> int:
    """Below 16 rows, torch runs a 1×1 convolution with another library, which differs in memory."""
    if not signature.name.startswith("convolution"):
        return 2
    image, weight = signature.inputs[signature.name.endswith("backward") :][:2]
    return 16 if set(weight.shape[2:]) == {1} and image.shape[0] >= 16 else 2


def _named(signature: OpSignature) -> list[tuple[str, Any]]:
    names = (argument.name for argument in signature.op._schema.arguments)
    return list(zip(names, signature.args, strict=False))


def _has_rows(argument: str) -> bool:
    return not argument.startswith(_ROWLESS_ARGUMENTS)


def _with_rows(signature: OpSignature, axis: int, rows: int, count: int) -> OpSignature:
    def shrink(name: str, value: Any) -> Any:
        if name == "workspace":
            sequence = shrink("input", signature.inputs[0])
            size = lstm_workspace_bytes(sequence, signature.inputs[2].shape[1])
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

    args = tuple(shrink(name, value) for name, value in _named(signature))
    return signature_of(signature.op, args, {name: shrink(name, v) for name, v in signature.kwargs})


def _approximate(signature: OpSignature) -> int:
    """Guess for a call that is too large to run even when shrunk. oneDNN reorders its operands."""
    sizes = [x.nbytes for x in signature.inputs]
    if signature.name == "convolution":
        return max(sum(sizes), signature.results.nbytes)
    if signature.name == "convolution_backward":
        return sum(sizes)
    return sizes[1] if signature.name == "native_batch_norm_backward" else 0
