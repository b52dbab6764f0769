"""This module describes an operator call by its shapes, which determine its memory and work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorMeta(NamedTuple):
    """The shape, strides and dtype of a tensor, without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype) -> TensorMeta:
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the smallest storage that can hold the tensor."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.elements else 0


@dataclass(eq=False)
class OpSignature:
    """An operator with its arguments, in which each tensor is replaced by a `TensorMeta`.

    Equal calls share one signature, so a block that is repeated 80 times is analysed once.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any = None
    """The operator's results as `TensorMeta`s, or None until they are known."""

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @functools.cached_property
    def inputs(self) -> list[TensorMeta]:
        return list(metas_in((self.args, self.kwargs)))

    def arguments(self, make: Callable[[TensorMeta], Tensor]) -> tuple[Any, dict[str, Any]]:
        """Return the positional and keyword arguments, with tensors that `make` creates."""
        kwargs = {name: map_metas(value, make) for name, value in self.kwargs}
        return map_metas(self.args, make), kwargs


_signatures: dict[Any, OpSignature] = {}


def signature_of(op: Any, args: Any, kwargs: dict[str, Any]) -> OpSignature:
    """Return the one signature that is shared by all calls with these shapes."""
    blur = _ignores_float_values(op)
    key = (op, to_metas(args, blur), tuple((k, to_metas(v, blur)) for k, v in kwargs.items()))
    # 1, 1.0 and True are equal as keys, but give results of different dtypes. So does a change of
    # the default dtype, which is how transformers builds a model in half precision.
    typed = (key, tuple(map(type, args)), torch.get_default_dtype())
    return _signatures.get(typed) or _signatures.setdefault(typed, OpSignature(*key))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


# The four functions below do not use torch's pytree. They run for every operator of a trace, on
# plain tuples and lists, where pytree is several times slower. It would also unpack a TensorMeta.


def flat_tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += flat_tensors(value)
    return found


def to_metas(value: Any, blur_floats: bool = False) -> Any:
    """Replace each tensor by its `TensorMeta` and each list by a tuple, to get a hashable value."""
    if isinstance(value, Tensor):
        return TensorMeta.of(value)
    if isinstance(value, tuple | list) and not isinstance(value, TensorMeta):
        return tuple(to_metas(item, blur_floats) for item in value)
    if isinstance(value, torch.Generator):
        return None
    return 0.5 if blur_floats and type(value) is float else value


def map_metas(value: Any, change: Callable[[TensorMeta], Any]) -> Any:
    if isinstance(value, TensorMeta):
        return change(value)
    if isinstance(value, tuple):
        return tuple(map_metas(item, change) for item in value)
    return value


def metas_in(value: Any) -> Iterator[TensorMeta]:
    if isinstance(value, TensorMeta):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from metas_in(item)


@functools.cache
def _ignores_float_values(op: Any) -> bool:
    """An optimizer's step sizes differ in every step but affect no shape, so they are ignored."""
    return torch.Tag.pointwise in op.tags or "_foreach_" in op.name()
