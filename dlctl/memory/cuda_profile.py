"""Makes a CPU trace take the kernels that CUDA would. Built from torch's rules, with no GPU."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from dlctl.memory.kernel import Kernel

aten = torch.ops.aten

ASSUMPTIONS = (
    "CUDA's memory comes from a profile of its kernels and allocator, not from a GPU",
    "the GPU is Ampere or newer, with flash and memory-efficient attention",
)
_HALVES = (torch.float16, torch.bfloat16)
_AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
# What CUDA's autocast runs in float32 and the CPU's leaves alone.
_CAST_TO_FLOAT = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p"),
    *("reciprocal", "rsqrt", "sinh", "tan", "softplus", "layer_norm", "group_norm", "rms_norm"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "cosine_similarity", "logsumexp"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_GIVE_FLOAT = ("sum", "sum.dim_IntList", "cumsum", "cumprod", "linalg_vector_norm")
_CAST_TO_HALF = ("einsum", "mv", "addmv", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@contextlib.contextmanager
def cuda_kernels(computing: bool) -> Iterator[None]:
    """With `computing`, values matter, so the fused kernels that a CPU lacks are left out."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        _register_autocast(library)
        library.impl("dropout", _dropout, "AutogradCPU")
        if not computing:
            library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
            for name in _GATES:
                library.impl(f"{name}.input", functools.partial(_recurrent, name), "AutogradCPU")
    try:
        with (
            patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
            patch("dlctl.model.learner.can_fuse", lambda *_: False),
            patch.multiple(Tensor, cuda=_stay, to=_to_cpu(Tensor.to)),
            patch.multiple(nn.Module, cuda=_stay, to=_to_cpu(nn.Module.to)),
        ):
            yield
    finally:
        library._destroy()


def cuda_scratch_bytes(kernel: Kernel) -> int:
    """cuDNN's workspace varies with its algorithm; most reorder the operands once."""
    if kernel.name.startswith("convolution"):
        return sum(layout.nbytes for layout in kernel.inputs)
    if kernel.name.startswith("_scaled_dot_product") and kernel.name.endswith("backward"):
        return 4 * kernel.inputs[1].elements  # the query's gradient is summed in float32
    if "softmax" in kernel.name and "backward" in kernel.name and "log" not in kernel.name:
        return kernel.inputs[0].nbytes  # gradient × output
    return 0


def _stay(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


def _to_cpu(move: Callable[..., Any]) -> Callable[..., Any]:
    def here(value: Any) -> Any:
        named = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if named else value

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        return move(self, *map(here, args), **{name: here(v) for name, v in kwargs.items()})

    return to


def _register_autocast(library: torch.library.Library) -> None:
    rules = dict.fromkeys(_CAST_TO_FLOAT, _in_float) | dict.fromkeys(_GIVE_FLOAT, _giving_float)
    rules |= dict.fromkeys(_CAST_TO_HALF, _in_half)
    rules |= {"softmax.int": _softmax, "log_softmax.int": _softmax}
    rules["cross_entropy_loss"] = _cross_entropy
    for name, rule in rules.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, functools.partial(_below_autocast, rule, op), "AutocastCPU")


def _below_autocast(rule: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    half = torch.get_autocast_dtype("cpu")
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
        return rule(op, half, *args, **kwargs)


def _cast(values: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype in sources else x, values)


def _in_float(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return op(*_cast(args, _HALVES, torch.float32), **kwargs)


def _in_half(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return op(*_cast(args, (torch.float32,), half), **kwargs)


def _giving_float(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype in _HALVES and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _softmax(op: Any, half: torch.dtype, scores: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return op(scores, dim, dtype or (torch.float32 if scores.dtype in _HALVES else None))


def _cross_entropy(op: Any, half: torch.dtype, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    """CUDA has no rule for it as a whole, so its log_softmax and nll_loss are cast apart."""
    if target.is_floating_point() or len(rest) > 3 or scores.dtype not in _HALVES:
        return _in_float(op, half, scores, target, *rest)
    logs = functional.log_softmax(scores, int(scores.ndim > 1), dtype=scores.dtype)
    return aten.nll_loss_nd(logs.float(), target, *rest)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel keeps one byte for each element."""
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
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))
    fused = query.ndim == 4 and query.dtype != torch.float64 and query.shape[-1] % 4 == 0
    flash = query.dtype in _HALVES and mask is None and query.shape[-1] == value.shape[-1] <= 256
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
        sequence, states, weights = _cast([sequence, states, weights], (torch.float32,), torch.half)
    shape = (_GATES[name], layers, 1 + bidirectional, len(states))
    return _CudnnRecurrent.apply(shape, sequence, *states, *weights)


class _CudnnRecurrent(torch.autograd.Function):
    """cuDNN keeps the gates and states of every step in a reserve, and needs as much to work."""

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
        workspace = torch.empty_like(reserve)
        wanted = zip(inputs, ctx.needs_input_grad[1:], strict=True)
        results = [torch.empty_like(each) if needed else None for each, needed in wanted]
        del workspace
        return None, *results
