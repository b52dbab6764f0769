"""Tensors as raw bytes, so that the server can batch and forward them without importing torch."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from dlctl.protocol.frames import encode_frame
from dlctl.protocol.serving import BatchFrame, OutputStructure, Reply, ReplyFrame, TensorHeader
from dlctl.spec.run.example import TEXT

Bytes = bytes | bytearray | memoryview
_FLOAT_FORMATS = {"float16": "e", "float32": "f", "float64": "d"}
_FINITE_CHECK_VALUES = 10_000


class RawTensor(NamedTuple):
    """A tensor's dtype, shape and contiguous bytes. The first axis is the rows of a batch."""

    dtype: str
    """The name of a torch dtype, or TEXT."""
    shape: tuple[int, ...]
    data: Bytes
    texts: Sequence[bytes] = ()
    """The values of a TEXT tensor, whose `data` is empty."""

    @classmethod
    def from_bytes(cls, dtype: str, shape: tuple[int, ...], data: Bytes) -> RawTensor:
        """Undo `to_bytes`. Raises ValueError if the strings in `data` do not match the shape."""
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
        """Return the KServe v2 binary form, in which each string follows its length."""
        if not self.texts:
            return self.data
        return b"".join([len(text).to_bytes(4, "little") + text for text in self.texts])

    def rows(self, start: int, stop: int) -> RawTensor:
        """Return a slice of the rows. Numbers are not copied."""
        stop = min(stop, self.shape[0])
        shape = (stop - start, *self.shape[1:])
        if self.texts:
            per_row = len(self.texts) // self.shape[0]
            return RawTensor(TEXT, shape, b"", self.texts[start * per_row : stop * per_row])
        per_row = len(self.data) // self.shape[0]
        return RawTensor(self.dtype, shape, memoryview(self.data)[start * per_row : stop * per_row])

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


RawTensors = dict[str, RawTensor]
"""Tensors by name. A positional input has its position as its name."""


class ModelOutput(NamedTuple):
    """The tensors that one version of the model returned for a batch or a request."""

    tensors: RawTensors
    structure: OutputStructure
    version: int

    def has_rows(self, count: int) -> bool:
        """Whether the first axis of every tensor has this length."""
        return all(tensor.shape[:1] == (count,) for tensor in self.tensors.values())

    def is_finite(self) -> bool:
        """Whether the first values of every float tensor are finite. The rest are not checked."""
        for tensor in self.tensors.values():
            if code := _FLOAT_FORMATS.get(tensor.dtype):
                count = min(tensor.size, _FINITE_CHECK_VALUES)
                if not all(map(math.isfinite, struct.unpack_from(f"<{count}{code}", tensor.data))):
                    return False
        return True

    def rows(self, start: int, stop: int) -> ModelOutput:
        return ModelOutput(slice_rows(self.tensors, start, stop), self.structure, self.version)


def count_rows(inputs: RawTensors) -> int:
    return next(iter(inputs.values())).shape[0]


def slice_rows(tensors: RawTensors, start: int, stop: int) -> RawTensors:
    return {name: tensor.rows(start, stop) for name, tensor in tensors.items()}


def batch_key(tensors: RawTensors) -> tuple[object, ...]:
    """Return a key that is equal for sets of tensors whose rows can be concatenated."""
    return tuple([(name, tensor.dtype, tensor.shape[1:]) for name, tensor in tensors.items()])


def concat_rows(parts: Sequence[RawTensors]) -> RawTensors:
    """Concatenate sets of tensors that have the same `batch_key` along the first axis."""
    if len(parts) == 1:
        return parts[0]
    result = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts]
        shape = (sum([piece.shape[0] for piece in pieces]), *first.shape[1:])
        data = b"".join([piece.data for piece in pieces])
        texts = [text for piece in pieces for text in piece.texts] if first.texts else ()
        result[name] = RawTensor(first.dtype, shape, data, texts)
    return result


def encode_batch(inputs: RawTensors) -> list[Bytes]:
    """Return the buffers that send a batch to a replica."""
    headers, buffers = _serialize(inputs)
    frame: BatchFrame = {"tensors": headers}
    return [encode_frame(frame), *buffers]


def encode_reply(reply: Reply, outputs: RawTensors) -> list[Bytes]:
    """Return the buffers that send a replica's reply to the server."""
    headers, buffers = _serialize(outputs)
    frame: ReplyFrame = {"reply": reply, "tensors": headers}
    return [encode_frame(frame), *buffers]


def _serialize(tensors: RawTensors) -> tuple[list[TensorHeader], list[Bytes]]:
    headers: list[TensorHeader] = []
    buffers = []
    for name, tensor in tensors.items():
        data = tensor.to_bytes()
        headers.append((name, tensor.dtype, tensor.shape, len(data)))
        if data:
            buffers.append(data)
    return headers, buffers
