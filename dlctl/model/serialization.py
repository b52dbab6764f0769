"""This module splits a nested value into JSON and tensors, to send or store it without pickle.

The JSON's tags, such as `tensor` and `named`, are frozen: checkpoints hold them. That is also why
this does not use pytree, whose format is private and has no place for sets, bytes or arrays.
"""

from __future__ import annotations

import base64
import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlctl.model.rows import SavedRows, is_sharded, is_split_by_rows, local_part, local_rows

SERIALIZABLE_TYPES = "tensors, arrays, numbers, text and bytes, in lists, tuples, sets and mappings"


class NotSerializableError(TypeError):
    """A value has a type that cannot be stored without pickle. The message names the type."""

    def __init__(self, value: object) -> None:
        super().__init__(type(value).__name__)


def to_json_tree(value: Any, tensors: list[Tensor]) -> Any:
    """Return the value as JSON that refers to `tensors`. Dense tensors are appended, not copied."""

    def encode_all(items: Any) -> list[Any]:
        return [to_json_tree(item, tensors) for item in items]

    if is_sharded(value):
        return _encode_rows(value, tensors)
    if isinstance(value, Tensor):
        return _encode_tensor(value.detach(), tensors)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            return to_json_tree(value.tolist(), tensors)
        copy = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _encode_tensor(torch.from_numpy(copy), tensors)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return encode_all(value)
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        return (
            {"named": [list(fields), encode_all(value)]} if fields else {"tuple": encode_all(value)}
        )
    if isinstance(value, set | frozenset):
        return {"set": encode_all(value)}
    if isinstance(value, collections.deque):
        return {"deque": [encode_all(value), value.maxlen]}
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, collections.Counter) else "dict"
        return {kind: [encode_all(pair) for pair in value.items()]}
    raise NotSerializableError(value)


def from_json_tree(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Rebuild the value that `to_json_tree` split into this JSON and these tensors."""
    if isinstance(tree, list):
        return [from_json_tree(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    [(kind, inner)] = tree.items()
    inner = from_json_tree(inner, tensors)
    return tensors[inner] if kind == "tensor" else _DECODERS[kind](inner)


def _encode_tensor(tensor: Tensor, tensors: list[Tensor]) -> Any:
    if tensor.is_sparse:
        tensor = tensor.cpu().coalesce()  # An emergency save must not run a GPU kernel.
        parts = [_encode_tensor(part, tensors) for part in (tensor.indices(), tensor.values())]
        return {"sparse": [*parts, list(tensor.shape)]}
    if tensor.is_complex():
        return {"complex": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), tensors)}
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        raise NotSerializableError(tensor)
    tensors.append(tensor)
    return {"tensor": len(tensors) - 1}


def _encode_rows(tensor: Any, tensors: list[Tensor]) -> Any:
    """Encode this worker's part of a DTensor. It is read back as `SavedRows`."""
    local = _encode_tensor(local_part(tensor), tensors)
    if all(each.is_replicate() for each in tensor.placements):
        return local
    if not is_split_by_rows(tensor):
        raise NotSerializableError(tensor)
    return {"rows": [list(tensor.shape), local_rows(tensor).start, local]}


@functools.cache
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Named", fields)


_DECODERS: dict[str, Any] = {
    "array": Tensor.numpy,
    "bytes": base64.b64decode,
    "complex": torch.view_as_complex,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    "deque": lambda parts: collections.deque(*parts),
    "dict": dict,
    "float": float,
    "named": lambda parts: _named_tuple(*parts[0])(*parts[1]),
    "rows": lambda parts: SavedRows(torch.Size(parts[0]), [(parts[1], parts[2])]),
    "scalar": lambda tensor: tensor.numpy()[()],
    "set": set,
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "tuple": tuple,
}
