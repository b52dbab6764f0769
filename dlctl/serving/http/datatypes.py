"""The protocol's types, and a tensor's values between JSON and bytes."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from typing import Any, NamedTuple

from dlctl.serving.http.refusal import Refusal, shown
from dlctl.serving.tensors import RawTensor


class Datatype(NamedTuple):
    name: str
    dtype: str
    code: str
    """struct's."""


_ALL = [
    Datatype("BOOL", "bool", "?"),
    *(Datatype(f"FP{n}", f"float{n}", code) for n, code in ((16, "e"), (32, "f"), (64, "d"))),
    *(Datatype(f"INT{8 << n}", f"int{8 << n}", code) for n, code in enumerate("bhiq")),
    *(Datatype(f"UINT{8 << n}", f"uint{8 << n}", code) for n, code in enumerate("BHIQ")),
]
DATATYPES = {each.dtype: each for each in _ALL}
"""By torch's name. JSON has no form for bfloat16, so it travels as FP32."""
DATATYPES["bfloat16"] = DATATYPES["float32"]


def values_of(tensor: RawTensor) -> tuple[Any, ...]:
    return struct.unpack(f"<{tensor.size}{DATATYPES[tensor.dtype].code}", tensor.data)


def bytes_of(name: str, datatype: Datatype, shape: list[int], data: Any) -> bytes:
    """`data` is flat, or nested as the shape is."""
    count = math.prod(shape)
    if type(data) is not list:
        raise Refusal(f"{name} needs `data`: a list of {count} values")
    if data and type(data[0]) is list:
        data = _flattened(name, shape, data)
    if len(data) != count:
        raise Refusal(f"{name} has {len(data)} values, and its shape {shape} needs {count}")
    try:
        if datatype.code != "?" or all(value in (0, 1) for value in data):
            return _layout(count, datatype.code).pack(*data)
    except (struct.error, OverflowError):
        pass
    place = next(n for n, value in enumerate(data) if not _fits(datatype, value))
    raise Refusal(f"{name}: value {place} is {shown(data[place])}, which is not {datatype.name}")


@functools.lru_cache(256)
def _layout(count: int, code: str) -> struct.Struct:
    return struct.Struct(f"<{count}{code}")


def _flattened(name: str, shape: list[int], data: list[Any]) -> list[Any]:
    level = [data]
    for length in shape:
        if any(type(row) is not list or len(row) != length for row in level):
            raise Refusal(f"{name}: its data is neither flat nor nested as its shape {shape} is")
        level = list(itertools.chain.from_iterable(level))
    return level


def _fits(datatype: Datatype, value: Any) -> bool:
    try:
        struct.pack(f"<{datatype.code}", value)
    except (struct.error, OverflowError):
        return False
    return datatype.code != "?" or value in (0, 1)
