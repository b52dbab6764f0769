"""Checks the indices of a model's embedding lookups before the lookups run.

On a GPU, an index out of range is a device-side assert, after which the replica must be replaced.
The check synchronizes with the device once for each lookup. That is cheap, because lookups come
first in a model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dlctl.model.batches import map_tensors
from dlctl.serving.errors import IndexRangeError


def check_embedding_indices(model: nn.Module) -> None:
    """Make the model's embedding modules raise IndexRangeError for an index out of range."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            # `forward` is wrapped because a hook cannot put a `with` block around the call.
            checked = functools.partial(_checked_forward, module.forward, name or "the model")
            module.forward = checked  # type: ignore[method-assign]


def _checked_forward(forward: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # reading a value would break the graph
        return forward(*args, **kwargs)
    with _LookupCheck(name):
        return forward(*args, **kwargs)


class _LookupCheck(TorchFunctionMode):
    """Checks the lookup call itself, because a subclass of Embedding may change the indices."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.embedding, functional.embedding_bag):
            self._check(indices=args[0], rows=args[1].shape[0])
        return func(*args, **(kwargs or {}))

    def _check(self, indices: torch.Tensor, rows: int) -> None:
        if indices.is_nested or not indices.numel():
            return
        if indices.is_cuda and torch.cuda.is_current_stream_capturing():
            return  # a CUDA graph cannot wait for the device
        for index in torch.stack(torch.aminmax(indices)).tolist():
            if not 0 <= index < rows:
                raise IndexRangeError(
                    f"index {index} is out of range for {self._name}, which takes 0 to {rows - 1}",
                    "check that the ids come from this model's tokenizer, and the input's length",
                )


class IndexingOnCpuFirst(TorchFunctionMode):
    """Tries each indexing of a GPU tensor on the CPU first, where a bad index only raises.

    This is slow. It is meant for a single trial of a shape that the model may not accept.
    """

    _INDEXING_OPS = ("__getitem__", "gather", "index_select", "take", "take_along_dim")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in self._INDEXING_OPS and args and args[0].is_cuda:
            func(*map_tensors(args, torch.Tensor.cpu), **map_tensors(kwargs, torch.Tensor.cpu))
        return func(*args, **kwargs)
