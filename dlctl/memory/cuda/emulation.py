"""This module makes a trace on a CPU use the kernels that CUDA would choose.

The choices follow torch's own rules, and need no GPU.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from dlctl.memory.cuda.autocast import HALF_DTYPES, cast_tensors, cuda_autocast
from dlctl.memory.ops.signature import OpSignature

aten = torch.ops.aten

ASSUMPTIONS = (
    "CUDA's memory comes from a profile of its kernels and allocator, not from a GPU",
    "the GPU is Ampere or newer, with flash and memory-efficient attention",
)
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@contextlib.contextmanager
def emulating_cuda(real: bool) -> Iterator[None]:
    """Make code in this block allocate as it would on a GPU.

    With `real`, the values matter, so the fused kernels that a CPU cannot run are not used.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
        library.impl("dropout", _dropout, "AutogradCPU")
        if not real:
            library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
            for name in _GATES:
                library.impl(f"{name}.input", functools.partial(_recurrent, name), "AutogradCPU")
    try:
        with (
            # Python code has no dispatcher entry to override, so the rest has to be patched.
            # Optimizers default to their foreach kernels only on the devices in this list.
            patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
            cuda_autocast(real),
            # SyncBatchNorm refuses CPU tensors. It saves what BatchNorm does, and a few statistics.
            patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm1d.forward),
            # User code that moves a tensor or a module to a GPU must leave it on the CPU.
            patch.multiple(Tensor, cuda=_no_move, to=_to_cpu(Tensor.to)),
            patch.multiple(nn.Module, cuda=_no_move, to=_to_cpu(nn.Module.to)),
        ):
            yield
    finally:
        library._destroy()


def cuda_workspace_bytes(signature: OpSignature) -> int:
    """Estimate a CUDA kernel's workspace. Most of cuDNN's algorithms reorder the operands once."""
    if signature.name.startswith("convolution"):
        return sum(meta.nbytes for meta in signature.inputs)
    if signature.name.startswith("_scaled_dot_product") and signature.name.endswith("backward"):
        return 4 * signature.inputs[1].elements  # the query's gradient is summed in float32
    if "softmax" in signature.name and "backward" in signature.name and "log" not in signature.name:
        return signature.inputs[0].nbytes  # gradient × output
    return 0


def _no_move(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


def _to_cpu(move: Callable[..., Any]) -> Callable[..., Any]:
    def on_cpu(value: Any) -> Any:
        named = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if named else value

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        return move(self, *map(on_cpu, args), **{name: on_cpu(v) for name, v in kwargs.items()})

    return to


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """CUDA's fused dropout saves a mask of one byte for each element."""
    return aten.native_dropout(input, p, True)[0] if train and p > 0 else input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Choose flash, memory-efficient or plain attention, as torch does on CUDA."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))
    fused = query.ndim == 4 and query.dtype != torch.float64 and query.shape[-1] % 4 == 0
    flash = (
        query.dtype in HALF_DTYPES and mask is None and query.shape[-1] == value.shape[-1] <= 256
    )
    if fused and flash and torch.backends.cuda.flash_sdp_enabled():
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
    if fused and query.shape[1] == key.shape[1] and torch.backends.cuda.mem_efficient_sdp_enabled():
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, torch.is_grad_enabled(), dropout, causal
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _recurrent(name: str, sequence: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    _, layers, _, _, bidirectional, _ = options
    states = list(state) if name == "lstm" else [state]
    if torch.is_autocast_enabled("cpu"):
        sequence, states, weights = cast_tensors(
            [sequence, states, weights], (torch.float32,), torch.half
        )
    shape = (_GATES[name], layers, 1 + bidirectional, len(states))
    return _CudnnRecurrent.apply(shape, sequence, *states, *weights)


class _CudnnRecurrent(torch.autograd.Function):
    """cuDNN saves every step's gates and states in a reserve, and needs a workspace as large."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], sequence: Tensor, *rest: Tensor) -> Any:
        gates, layers, directions, count = shape
        states, steps = rest[:count], sequence.shape[:2]
        output = sequence.new_empty(*steps, directions * states[0].shape[-1])
        cells = steps.numel() * directions * states[-1].shape[-1]
        workspace = sequence.new_empty(cells * (gates + 1))
        if any(ctx.needs_input_grad):
            reserve = sequence.new_empty(cells * layers * (gates + 2))
            ctx.save_for_backward(reserve, output, sequence, *rest)
        results = (output, *map(torch.empty_like, states))
        del workspace
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        reserve, _, *inputs = ctx.saved_tensors
        dense_gradient = gradients[0].contiguous()  # cuDNN does not take an expanded one.
        workspace = torch.empty_like(reserve)
        wanted = zip(inputs, ctx.needs_input_grad[1:], strict=True)
        results = [torch.empty_like(each) if needed else None for each, needed in wanted]
        del workspace, dense_gradient
        return None, *results
