"""Tensors as raw bytes, which is all that the front knows of them, and their form on a stream."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dlctl.protocol.frames import JsonObject, encode_frame
from dlctl.spec.run.example import TEXT

Bytes = bytes | bytearray | memoryview
_FLOAT_CODES, _LOOKED_AT = {"float16": "e", "float32": "f", "float64": "d"}, 10_000


class RawTensor(NamedTuple):
    dtype: str
    """torch's name for it, or TEXT."""
    shape: tuple[int, ...]
    data: Bytes
    texts: Sequence[bytes] = ()
    """The values of a TEXT tensor, which has no `data`."""

    @classmethod
    def from_bytes(cls, dtype: str, shape: tuple[int, ...], data: Bytes) -> RawTensor:
        """Undo `to_bytes`. Raises ValueError if text does not have this shape."""
        if dtype != TEXT:
            return cls(dtype, shape, data)
        texts, end = [], 0
        for _ in range(math.prod(shape)):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            texts.append(bytes(data[start:end]))
        if end != len(data):
            raise ValueError("the lengths of the strings do not add up")
        return cls(dtype, shape, b"", texts)

    def to_bytes(self) -> Bytes:
        """Return the protocol's binary form, in which each string follows its length."""
        if not self.texts:
            return self.data
        return b"".join([len(each).to_bytes(4, "little") + each for each in self.texts])

    def rows(self, start: int, stop: int) -> RawTensor:
        if self.texts:
            each, stop = len(self.texts) // self.shape[0], min(stop, self.shape[0])
            texts = self.texts[start * each : stop * each]
            return RawTensor(TEXT, (stop - start, *self.shape[1:]), b"", texts)
        each, stop = len(self.data) // self.shape[0], min(stop, self.shape[0])
        data = memoryview(self.data)[start * each : stop * each]
        return RawTensor(self.dtype, (stop - start, *self.shape[1:]), data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


RawTensors = dict[str, RawTensor]
"""An input that goes by position has its number for a name."""


class ModelOutput(NamedTuple):
    outputs: RawTensors
    form: Any
    """How the model had nested them, with a name in each tensor's place."""
    version: int

    def has_rows(self, count: int) -> bool:
        return all(each.shape[:1] == (count,) for each in self.outputs.values())

    def is_finite(self) -> bool:
        """As far as each tensor's first values show."""
        for each in self.outputs.values():
            if code := _FLOAT_CODES.get(each.dtype):
                values = struct.unpack_from(f"<{min(each.size, _LOOKED_AT)}{code}", each.data)
                if not all(map(math.isfinite, values)):
                    return False
        return True

    def rows(self, start: int, stop: int) -> ModelOutput:
        return ModelOutput(slice_rows(self.outputs, start, stop), self.form, self.version)


def slice_rows(tensors: RawTensors, start: int, stop: int) -> RawTensors:
    return {name: each.rows(start, stop) for name, each in tensors.items()}


def batch_key(tensors: RawTensors) -> tuple[object, ...]:
    """Equal for those that can be joined."""
    return tuple([(name, each.dtype, each.shape[1:]) for name, each in tensors.items()])


def concat_rows(parts: Sequence[RawTensors]) -> RawTensors:
    if len(parts) == 1:
        return parts[0]
    whole = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts]
        shape = (sum([each.shape[0] for each in pieces]), *first.shape[1:])
        texts = [text for each in pieces for text in each.texts] if first.texts else ()
        whole[name] = RawTensor(first.dtype, shape, b"".join([each.data for each in pieces]), texts)
    return whole


def on_the_wire(message: JsonObject, tensors: Mapping[str, RawTensor]) -> list[Bytes]:
    """A frame that lists them, then their bytes, which may be more than a frame can hold."""
    data = {name: each.to_bytes() for name, each in tensors.items()}
    listed = [(name, each.dtype, each.shape, len(data[name])) for name, each in tensors.items()]
    return [encode_frame(message | {"tensors": listed}), *filter(None, data.values())]
