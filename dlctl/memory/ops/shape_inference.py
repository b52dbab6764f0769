"""What a kernel would return, found without running it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor

from dlctl.memory.ops.signature import (
    OpSignature,
    TensorMeta,
    flat_tensors,
    is_dense,
    map_metas,
    to_metas,
)

_PAGE_BYTES = 4096
_ONEDNN_LSTM = 2
_SHRINKING = ("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "soft_margin_loss", "col2im")


class NeedsValues(Exception):
    """The result's shape depends on the values of the arguments, or torch cannot predict it."""


def result_layouts(kernel: OpSignature) -> Any:
    if kernel.results is None:
        known = _ctc_layouts(kernel) or _transformer_layouts(kernel) or _weight_norm_layouts(kernel)
        kernel.results = known or _mend(kernel, _ask_in_any_dtype(kernel))
    return kernel.results


def unshrunk_bytes(kernel: OpSignature) -> int:
    """These may make a result the size of their input and then shrink it, which frees nothing."""
    if kernel.name not in _SHRINKING or not _keeps_the_excess(kernel.name):
        return 0
    return kernel.inputs[0].elements * kernel.inputs[0].dtype.itemsize


@functools.cache
def _keeps_the_excess(name: str) -> bool:
    """It differs between releases of torch, so the real kernel is asked."""
    tiny = torch.zeros(1, 4, 9, dtype=torch.float32, device="cpu")
    others = ([4, 4], [2, 2], [1, 1], [0, 0], [1, 1]) if name == "col2im" else (tiny,)
    result = getattr(torch.ops.aten, name)(tiny, *others)
    return result.untyped_storage().nbytes() > result.nbytes


def _ask_in_any_dtype(kernel: OpSignature) -> Any:
    """Some fake kernels, as for a mixture's grouped products, take fewer dtypes than real ones."""

    def recast(value: Any, before: torch.dtype, after: torch.dtype) -> Any:
        return map_metas(value, lambda x: x._replace(dtype=after) if x.dtype == before else x)

    try:
        return _ask_fake_tensors(kernel)
    except RuntimeError as error:
        dtypes = {layout.dtype for layout in kernel.inputs if layout.dtype.is_floating_point}
        if len(dtypes) == 1:
            dtype = dtypes.pop()
            halved = OpSignature(
                kernel.op, *recast((kernel.args, kernel.kwargs), dtype, torch.bfloat16)
            )
            with contextlib.suppress(RuntimeError):
                return recast(_ask_fake_tensors(halved), torch.bfloat16, dtype)
        raise error


def _ctc_layouts(kernel: OpSignature) -> Any:
    """CTC has no fake kernel, though its shapes follow from the lengths that it is given."""
    if kernel.op is torch.ops.aten._ctc_loss_backward.default:
        return TensorMeta.dense(kernel.inputs[1].shape, kernel.inputs[1].dtype)
    if kernel.op is not torch.ops.aten._ctc_loss.default:
        return None
    scores, states = kernel.inputs[0], 2 * max(kernel.args[3]) + 1
    steps, rows, _ = scores.shape
    return TensorMeta.dense((rows,), scores.dtype), TensorMeta.dense(
        (rows, steps, states), scores.dtype
    )


def _transformer_layouts(kernel: OpSignature) -> Any:
    """nn.Transformer's layers run these in inference. Older releases have no fake kernels."""
    if kernel.name not in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):
        return None
    query = kernel.inputs[0]
    output = TensorMeta.dense(query.shape, query.dtype)
    if kernel.name == "_transformer_encoder_layer_fwd":
        return output
    given = dict(
        zip((each.name for each in kernel.op._schema.arguments), kernel.args, strict=False)
    )
    if not given.get("need_weights", True):
        return output, None
    rows, length, _ = query.shape
    heads = () if given.get("average_attn_weights", True) else (given["num_head"],)
    return output, TensorMeta.dense((rows, *heads, length, length), query.dtype)


def _weight_norm_layouts(kernel: OpSignature) -> Any:
    """Older releases have no fake kernel for the gradients of its direction and its length."""
    if kernel.name != "_weight_norm_interface_backward":
        return None
    return tuple(TensorMeta.dense(each.shape, each.dtype) for each in kernel.inputs[1:3])


@functools.cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # each kernel is asked about once
    return mode


def _ask_fake_tensors(kernel: OpSignature) -> Any:
    mode = _fake_mode()

    def meta(layout: TensorMeta) -> torch.Tensor:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")

    def fake(layout: TensorMeta) -> torch.Tensor:
        return fake_tensor.FakeTensor(mode, meta(layout), torch.device("cpu"))

    try:
        args, kwargs = kernel.arguments(fake)
        # It would log each error, and a kept record would keep the step's tensors alive.
        with mode, patch.object(fake_tensor.log, "disabled", True):
            results = kernel.op(*args, **kwargs)
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        raise NeedsValues from None
    except fake_tensor.UnsupportedOperatorException:
        if not kernel.name.startswith("_fft_"):
            raise NeedsValues from None
        # Older releases refuse these only because they are unsure of the result's strides.
        args, kwargs = kernel.arguments(meta)
        results = kernel.op(*args, **kwargs)
    if not all(map(is_dense, flat_tensors([results]))):
        raise NeedsValues
    return to_metas(results)


def _mend(kernel: OpSignature, results: Any) -> Any:
    if kernel.name == "mkldnn_rnn_layer" and kernel.args[-1]:
        workspace = lstm_workspace_bytes(kernel.inputs[0], hidden=kernel.args[10])
        return (*results[:3], TensorMeta((workspace,), (1,), torch.uint8))
    if kernel.name == "native_layer_norm_backward":  # the fake one follows the gradient's strides
        return map_metas(results, lambda x: TensorMeta.dense(x.shape, x.dtype))
    return results


def lstm_workspace_bytes(sequence: TensorMeta, hidden: int) -> int:
    """Return what oneDNN keeps for an LSTM layer's backward pass. Its fake kernel gives 0."""
    return _lstm_workspace_bytes(sequence, hidden, _lstm_state_copies())


@functools.cache
def _lstm_state_copies() -> int:
    """Count the copies of the states in the workspace. It varies, so the real kernel is asked."""
    sequence, hidden = TensorMeta.dense((1, 16, 16), torch.float32), 16
    shapes = [
        sequence.shape,
        *[(4 * hidden, hidden)] * 2,
        *[(4 * hidden,)] * 2,
        *[(16, hidden)] * 2,
    ]
    tensors = [torch.zeros(shape, dtype=sequence.dtype, device="cpu") for shape in shapes]
    with torch.enable_grad():
        workspace = torch.ops.aten.mkldnn_rnn_layer(
            *tensors, False, [], _ONEDNN_LSTM, hidden, 1, True, False, False, True
        )[3]
    without, with_one = (_lstm_workspace_bytes(sequence, hidden, copies) for copies in (0, 1))
    return round((workspace.nbytes - without) / (with_one - without))


def _lstm_workspace_bytes(sequence: TensorMeta, hidden: int, state_copies: int) -> int:
    steps, rows, inputs = sequence.shape
    item = sequence.dtype.itemsize

    def padded(width: int, itemsize: int) -> int:
        line = 64 // itemsize
        width = -(-width // line) * line
        return (width + line * (width % 256 == 0)) * itemsize

    states, widest = 2 * (steps + 1) * rows, max(inputs, hidden)
    parts = [steps * rows * padded(4 * hidden, item), steps * rows * padded(hidden, item)]
    parts += [states * padded(widest, item)] * state_copies + [states * hidden * item]
    parts += [states * padded(widest, 4)] * 2 + [states * hidden * 4]  # the states' gradients
    return sum(-(-part // _PAGE_BYTES) * _PAGE_BYTES for part in parts)
