"""The datatypes of KServe v2, and the conversion of tensor values between JSON and bytes."""

from __future__ import annotations

import functools
import itertools
import json
import math
import struct
from typing import Any, NamedTuple

import orjson

from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.tensors import RawTensor
from dlctl.spec.run.example import TEXT


class Datatype(NamedTuple):
    """A tensor type, with its names in the protocol, in torch and in the struct module."""

    name: str
    dtype: str
    code: str

    @property
    def size(self) -> int:
        """The size of one value, in bytes."""
        return _struct(1, self.code).size


_ALL = [
    Datatype("BOOL", "bool", "?"),
    *(Datatype(f"FP{n}", f"float{n}", code) for n, code in ((16, "e"), (32, "f"), (64, "d"))),
    *(Datatype(f"INT{8 << n}", f"int{8 << n}", code) for n, code in enumerate("bhiq")),
    *(Datatype(f"UINT{8 << n}", f"uint{8 << n}", code) for n, code in enumerate("BHIQ")),
]
DATATYPES = {each.dtype: each for each in _ALL}
"""The datatypes by torch's names. JSON has no form for bfloat16, so it travels as FP32."""
DATATYPES["bfloat16"] = DATATYPES["float32"]
DATATYPES[TEXT] = Datatype("BYTES", TEXT, "32s")  # the width is only a guess, for estimates
_MAX_STRINGS = 100_000
# JSON has no such numbers. Protobuf's JSON form writes these strings, and numpy reads them.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def tensor_to_json(name: str, tensor: RawTensor) -> bytes:
    """Write a tensor's values as a flat JSON list."""
    if tensor.dtype == TEXT:
        try:
            return orjson.dumps([each.decode() for each in tensor.texts])
        except UnicodeDecodeError:
            raise HTTPError(
                f"{name} is not UTF-8, so JSON cannot hold it; ask for binary"
            ) from None
    values = _struct(tensor.size, DATATYPES[tensor.dtype].code).unpack(tensor.data)
    if b"null" in (text := orjson.dumps(values)):  # orjson writes NaN and infinity as null
        return orjson.dumps([each if math.isfinite(each) else json.dumps(each) for each in values])
    return text


def tensor_from_json(name: str, datatype: Datatype, shape: list[int], data: Any) -> RawTensor:
    """Make a tensor from `data`, which is either flat or nested to match the shape."""
    count = math.prod(shape)
    if type(data) is not list:
        kind = "strings" if datatype.dtype == TEXT else "values"
        raise HTTPError(f"{name} needs `data`: a list of {count} {kind}")
    if data and type(data[0]) is list:
        data = _flatten(name, shape, data)
    if len(data) != count:
        raise wrong_count_error(name, shape, len(data))
    if datatype.dtype != TEXT:
        return RawTensor(datatype.dtype, tuple(shape), pack_values(name, datatype, data))
    _check_string_count(name, count)
    texts = []
    for index, value in enumerate(data):
        try:
            texts.append(value.encode())
        except (AttributeError, UnicodeEncodeError):
            raise HTTPError(
                f"{name}: value {index} is {short_repr(value)}, which is not text"
            ) from None
    return RawTensor(TEXT, tuple(shape), b"", texts)


def tensor_from_binary(
    name: str, datatype: Datatype, shape: list[int], size: Any, rest: memoryview
) -> RawTensor:
    """Make a tensor from the first `size` bytes of `rest`."""
    count = math.prod(shape)
    if type(size) is not int or size < 0:
        raise HTTPError(
            f"{name} has binary_data_size {short_repr(size)}; expected a count of bytes"
        )
    if datatype.dtype != TEXT:
        needed = count * datatype.size
        if size != needed or len(rest) < needed:
            actual = size if size != needed else len(rest)
            raise HTTPError(
                f"{name} has {short_repr(actual)} bytes, and its shape {shape} needs {needed}"
            )
        return RawTensor(datatype.dtype, tuple(shape), rest[:size])
    _check_string_count(name, count)
    try:
        tensor = RawTensor.from_bytes(TEXT, tuple(shape), rest[:size])
        for each in tensor.texts:
            each.decode()
    except UnicodeDecodeError as error:
        raise HTTPError(f"{name} is not UTF-8 text: {error.reason}") from None
    except ValueError:
        problem = f"{name} is not the {count} strings that its shape {shape} needs"
        raise HTTPError(f"{problem}, each after its length in 4 little-endian bytes") from None
    return tensor


def pack_values(name: str, datatype: Datatype, values: list[Any], first_index: int = 0) -> bytes:
    """Return the bytes of these numbers. `first_index` is their offset, for error messages."""
    packer = _struct(len(values), datatype.code)
    try:
        if datatype.code != "?" or all(value in (0, 1) for value in values):
            return packer.pack(*values)
    except (struct.error, OverflowError):
        pass
    # The slow path converts "NaN" and "Infinity", and finds the value that does not fit.
    if datatype.name.startswith("FP"):
        values = [_NOT_FINITE.get(each, each) if type(each) is str else each for each in values]
    for index, value in enumerate(values, first_index):
        if not _fits(datatype, value):
            raise HTTPError(
                f"{name}: value {index} is {short_repr(value)}, which is not {datatype.name}"
            )
    return packer.pack(*values)


def wrong_count_error(name: str, shape: list[int], count: int) -> HTTPError:
    return HTTPError(f"{name} has {count} values, and its shape {shape} needs {math.prod(shape)}")


def nesting_error(name: str, shape: list[int]) -> HTTPError:
    return HTTPError(f"{name}: its data is neither flat nor nested as its shape {shape} is")


def _check_string_count(name: str, count: int) -> None:
    if count > _MAX_STRINGS:
        raise HTTPError(f"{name} may have {_MAX_STRINGS:,} strings; send fewer rows", 413)


@functools.lru_cache(256)
def _struct(count: int, code: str) -> struct.Struct:
    return struct.Struct(f"<{count}{code}")


def _flatten(name: str, shape: list[int], data: list[Any]) -> list[Any]:
    level = [data]
    for length in shape:
        if any(type(row) is not list or len(row) != length for row in level):
            raise nesting_error(name, shape)
        level = list(itertools.chain.from_iterable(level))
    return level


def _fits(datatype: Datatype, value: Any) -> bool:
    try:
        struct.pack(f"<{datatype.code}", value)
    except (struct.error, OverflowError):
        return False
    return datatype.code != "?" or value in (0, 1)
