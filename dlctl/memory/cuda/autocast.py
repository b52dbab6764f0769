"""This module makes autocast in a CPU trace behave as it would on CUDA.

The trace's tensors are on the CPU, so CPU autocast stands in for CUDA autocast. The two are enabled
and disabled together, and CPU autocast is given CUDA's rule for each operator.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.amp import autocast_mode
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from dlctl.memory.ops.signature import flat_tensors

aten = torch.ops.aten

HALF_DTYPES = (torch.float16, torch.bfloat16)
_AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
# CUDA autocast has a rule for these operators, and CPU autocast does not.
_CAST_TO_FLOAT = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p"),
    *("reciprocal", "rsqrt", "sinh", "tan", "softplus", "layer_norm", "group_norm", "rms_norm"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "cosine_similarity", "logsumexp"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "dist", "pdist", "renorm"),
)
_RETURN_FLOAT = ("sum", "sum.dim_IntList", "cumsum", "cumprod", "linalg_vector_norm")
_CAST_TO_HALF = (
    *("einsum", "mv", "addmv", "addr", "linalg_multi_dot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
)
_CAST_TO_WIDEST = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot"),
    *("index_put", "tensordot", "scatter_add"),
)
# CUDA has no rule for these operators, but has the CPU's rule for the operators that they call.
_CPU_RULES_KEPT = ("conv1d.padding", "conv2d.padding", "conv3d.padding", "cross_entropy_loss")


@contextlib.contextmanager
def allowing_cuda_autocast() -> Iterator[None]:
    """Keep `torch.autocast("cuda")` enabled when it is created on a machine with no GPU.

    A decorator is created when its module is imported, so this must cover the user's imports too.
    """
    # These are patched because torch has no option to skip its checks for a GPU.
    with (
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.cuda.is_bf16_supported", lambda *args, **kwargs: True),
    ):
        yield


@contextlib.contextmanager
def cuda_autocast(real: bool) -> Iterator[None]:
    """Apply CUDA's autocast rules to CPU tensors in this block.

    With `real`, operators really run, so those that a CPU supports only in float32 stay in float32.
    """
    cast = autocast_mode._cast
    with (
        allowing_cuda_autocast(),
        _cuda_rules(real),
        _cuda_default_dtype(),
        # These are patched because user code names "cuda", while its tensors are on the CPU.
        patch("torch.set_autocast_enabled", _for_both_devices(torch.set_autocast_enabled)),
        patch("torch.set_autocast_dtype", _for_both_devices(torch.set_autocast_dtype)),
        # This is patched because `custom_fwd` casts only the inputs on the device that it names.
        patch.object(autocast_mode, "_cast", lambda value, _, dtype: cast(value, "cpu", dtype)),
    ):
        yield


@contextlib.contextmanager
def _cuda_default_dtype() -> Iterator[None]:
    before = torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_dtype("cpu", before)


def _for_both_devices(setter: Callable[..., None]) -> Callable[..., None]:
    """Give the CPU and CUDA one state, so a step may name "cuda" or `x.device.type`."""

    def set_both(*args: Any) -> None:
        *named, value = args  # no device means CUDA
        for device in ["cpu", "cuda"] if named in ([], ["cpu"], ["cuda"]) else named:
            setter(device, value)

    return set_both


@contextlib.contextmanager
def _cuda_rules(real: bool) -> Iterator[None]:
    on_cpu, on_cuda = _operators_with_rules("AutocastCPU"), _operators_with_rules("AutocastCUDA")
    rules = dict.fromkeys(_CAST_TO_FLOAT, _in_float) | dict.fromkeys(
        _RETURN_FLOAT, _returning_float
    )
    rules |= dict.fromkeys(_CAST_TO_HALF, _in_half) | dict.fromkeys(_CAST_TO_WIDEST, _in_widest)
    rules |= {"softmax.int": _softmax, "log_softmax.int": _softmax}
    rules = {name: rule for name, rule in rules.items() if name in on_cuda}  # releases differ
    rules["cross_entropy_loss"] = _cross_entropy
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
            for name, rule in rules.items():
                packet, _, overload = name.partition(".")
                op = getattr(getattr(aten, packet), overload or "default")
                library.impl(name, functools.partial(_below_autocast, rule, op), "AutocastCPU")
            for name in () if real else on_cpu.difference(on_cuda, _CPU_RULES_KEPT):
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        yield
    finally:
        library._destroy()


@functools.cache
def _operators_with_rules(key: str) -> frozenset[str]:
    """List the operators with an autocast rule. Even a CPU build of torch registers CUDA's."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def _below_autocast(rule: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    half = torch.get_autocast_dtype("cpu")
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
        return rule(op, half, *args, **kwargs)


def cast_tensors(values: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype in sources else x, values)


def _in_float(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return op(*cast_tensors(args, HALF_DTYPES, torch.float32), **kwargs)


def _in_half(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return op(*cast_tensors(args, (torch.float32,), half), **kwargs)


def _in_widest(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    mixed = any(tensor.dtype == torch.float32 for tensor in flat_tensors(args))
    return _in_float(op, half, *args, **kwargs) if mixed else op(*args, **kwargs)


def _returning_float(op: Any, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype in HALF_DTYPES and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _softmax(op: Any, half: torch.dtype, scores: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return op(scores, dim, dtype or (torch.float32 if scores.dtype in HALF_DTYPES else None))


def _cross_entropy(op: Any, half: torch.dtype, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    """CUDA has no rule for cross_entropy itself, but casts its log_softmax and its nll_loss."""
    if target.is_floating_point() or len(rest) > 3 or scores.dtype not in HALF_DTYPES:
        return _in_float(op, half, scores, target, *rest)
    logs = functional.log_softmax(scores, int(scores.ndim > 1), dtype=scores.dtype)
    return aten.nll_loss_nd(logs.float(), target, *rest)
