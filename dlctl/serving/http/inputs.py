"""Checks the tensors of a request against the model's signature, and makes sample tensors."""

from __future__ import annotations

import math
from typing import Any

from dlctl.protocol.frames import JsonObject
from dlctl.protocol.serving import InputSignature
from dlctl.serving.http.datatypes import DATATYPES, pack_values
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.tensors import RawTensor
from dlctl.spec.run.example import SAMPLE_TEXT, TEXT


class ModelInput:
    """One input of the served model, under the name and datatype that clients see."""

    def __init__(self, signature: InputSignature) -> None:
        self.key = signature["key"]
        self.name = f"input_{self.key}" if self.key.isdigit() else self.key
        self.datatype = DATATYPES[signature["dtype"]]
        self.shape = signature["shape"]
        self.has_varying_length = -1 in self.shape[1:]
        self.max_shape, self.sample_shape = signature["max_shape"], tuple(signature["sample_shape"])
        self._sample_number = signature["sample_value"]

    def check(self, entry: JsonObject) -> list[int]:
        """Check a request's datatype and shape, and return the shape."""
        name, shape, expected = self.name, entry.get("shape"), self.shape
        if (given := entry.get("datatype")) != self.datatype.name:
            raise HTTPError(
                f"{name} has datatype {short_repr(given)}; expected {self.datatype.name}"
            )
        if (
            type(shape) is not list
            or len(shape) != len(expected)
            or not all(map(_is_allowed_length, shape, expected))
        ):
            raise HTTPError(
                f"{name} has shape {short_repr(shape)}; expected {expected}, rows first"
            )
        return shape

    @property
    def sample_value(self) -> Any:
        """A value that the model accepted when it was warmed up."""
        if self.datatype.dtype == TEXT:
            return SAMPLE_TEXT
        return bool(self._sample_number) if self.datatype.name == "BOOL" else self._sample_number

    def sample(self, shape: tuple[int, ...]) -> RawTensor:
        """Make a tensor of this shape that is filled with the sample value."""
        count = math.prod(shape)
        if self.datatype.dtype == TEXT:
            return RawTensor(TEXT, shape, b"", [SAMPLE_TEXT.encode()] * count)
        value = pack_values(self.name, self.datatype, [self.sample_value])
        return RawTensor(self.datatype.dtype, shape, value * count)


def _is_allowed_length(length: Any, wanted: int) -> bool:
    return type(length) is int and (0 < length < 1 << 63 if wanted < 0 else length == wanted)
