"""This module infers the shapes of an operator's results without running the operator."""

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


class NeedsValuesError(Exception):
    """The result's shape depends on the arguments' values, or torch cannot predict it."""


def result_metas(signature: OpSignature) -> Any:
    """Return the operator's results as `TensorMeta`s, or raise a NeedsValuesError."""
    if signature.results is None:
        known = (
            _ctc_results(signature)
            or _transformer_results(signature)
            or _weight_norm_results(signature)
        )
        signature.results = known or _correct(signature, _infer_in_any_dtype(signature))
    return signature.results


def unshrunk_bytes(signature: OpSignature) -> int:
    """Return the real storage size of a result that its kernel has shrunk, or else 0.

    Some kernels make a result as large as their input and then shrink it, which frees nothing.
    """
    if signature.name not in _SHRINKING or not _keeps_unshrunk_storage(signature.name):
        return 0
    return signature.inputs[0].elements * signature.inputs[0].dtype.itemsize


@functools.cache
def _keeps_unshrunk_storage(name: str) -> bool:
    """Run the real kernel to find out, as the answer differs between torch releases."""
    tiny = torch.zeros(1, 4, 9, dtype=torch.float32, device="cpu")
    others = ([4, 4], [2, 2], [1, 1], [0, 0], [1, 1]) if name == "col2im" else (tiny,)
    result = getattr(torch.ops.aten, name)(tiny, *others)
    return result.untyped_storage().nbytes() > result.nbytes


def _infer_in_any_dtype(signature: OpSignature) -> Any:
    """Retry in bfloat16, as some fake kernels (grouped_mm) accept fewer dtypes than real ones."""

    def recast(value: Any, before: torch.dtype, after: torch.dtype) -> Any:
        return map_metas(value, lambda x: x._replace(dtype=after) if x.dtype == before else x)

    try:
        return _run_on_fake_tensors(signature)
    except RuntimeError as error:
        dtypes = {meta.dtype for meta in signature.inputs if meta.dtype.is_floating_point}
        if len(dtypes) == 1:
            dtype = dtypes.pop()
            halved = OpSignature(
                signature.op, *recast((signature.args, signature.kwargs), dtype, torch.bfloat16)
            )
            with contextlib.suppress(RuntimeError):
                return recast(_run_on_fake_tensors(halved), torch.bfloat16, dtype)
        raise error


def _ctc_results(signature: OpSignature) -> Any:
    """CTC loss has no fake kernel, but its shapes follow from the lengths that it is given."""
    if signature.op is torch.ops.aten._ctc_loss_backward.default:
        return TensorMeta.dense(signature.inputs[1].shape, signature.inputs[1].dtype)
    if signature.op is not torch.ops.aten._ctc_loss.default:
        return None
    scores, states = signature.inputs[0], 2 * max(signature.args[3]) + 1
    steps, rows, _ = scores.shape
    return TensorMeta.dense((rows,), scores.dtype), TensorMeta.dense(
        (rows, steps, states), scores.dtype
    )


def _transformer_results(signature: OpSignature) -> Any:
    """nn.Transformer runs these in inference, and older releases have no fake kernels for them."""
    if signature.name not in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):
        return None
    query = signature.inputs[0]
    output = TensorMeta.dense(query.shape, query.dtype)
    if signature.name == "_transformer_encoder_layer_fwd":
        return output
    given = dict(
        zip((each.name for each in signature.op._schema.arguments), signature.args, strict=False)
    )
    if not given.get("need_weights", True):
        return output, None
    rows, length, _ = query.shape
    heads = () if given.get("average_attn_weights", True) else (given["num_head"],)
    return output, TensorMeta.dense((rows, *heads, length, length), query.dtype)


def _weight_norm_results(signature: OpSignature) -> Any:
    """Older releases have no fake kernel for the backward pass of weight normalisation."""
    if signature.name != "_weight_norm_interface_backward":
        return None
    return tuple(TensorMeta.dense(each.shape, each.dtype) for each in signature.inputs[1:3])


@functools.cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # each signature is inferred only once
    return mode


def _run_on_fake_tensors(signature: OpSignature) -> Any:
    mode = _fake_mode()

    def on_meta_device(meta: TensorMeta) -> torch.Tensor:
        return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")

    def fake(meta: TensorMeta) -> torch.Tensor:
        return fake_tensor.FakeTensor(mode, on_meta_device(meta), torch.device("cpu"))

    try:
        args, kwargs = signature.arguments(fake)
        # The logger is patched off because the fake mode logs each error, and a handler that kept
        # the record would keep the step's tensors alive.
        with mode, patch.object(fake_tensor.log, "disabled", True):
            results = signature.op(*args, **kwargs)
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        raise NeedsValuesError from None
    except fake_tensor.UnsupportedOperatorException:
        if not signature.name.startswith("_fft_"):
            raise NeedsValuesError from None
        # Older releases refuse FFTs only because they are unsure of the result's strides.
        args, kwargs = signature.arguments(on_meta_device)
        results = signature.op(*args, **kwargs)
    if not all(map(is_dense, flat_tensors([results]))):
        raise NeedsValuesError
    return to_metas(results)


def _correct(signature: OpSignature, results: Any) -> Any:
    """Correct the results for which the fake kernel differs from the real one."""
    if signature.name == "mkldnn_rnn_layer" and signature.args[-1]:
        workspace = lstm_workspace_bytes(signature.inputs[0], hidden=signature.args[10])
        return (*results[:3], TensorMeta((workspace,), (1,), torch.uint8))
    if signature.name == "native_layer_norm_backward":
        # The fake kernel copies the gradient's strides.
        return map_metas(results, lambda x: TensorMeta.dense(x.shape, x.dtype))
    return results


def lstm_workspace_bytes(sequence: TensorMeta, hidden: int) -> int:
    """Return what oneDNN keeps for an LSTM layer's backward pass. The fake kernel gives 0."""
    return _lstm_workspace_bytes(sequence, hidden, _lstm_state_copies())


@functools.cache
def _lstm_state_copies() -> int:
    """Count the copies of the states in the workspace by running the real kernel, as it varies."""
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
