"""One input of the served model: which tensors a request may give for it."""

from __future__ import annotations

import math
from typing import Any

from dlctl.protocol.frames import JsonObject
from dlctl.serving.http.datatypes import DATATYPES, packed
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.tensors import RawTensor
from dlctl.spec.run.example import SAMPLE_TEXT, TEXT


class ModelInput:
    """`facts` is the input's entry in the model's signature."""

    def __init__(self, facts: JsonObject) -> None:
        self.key: str = facts["key"]
        self.name = f"input_{self.key}" if self.key.isdigit() else self.key
        self.datatype = DATATYPES[facts["dtype"]]
        self.shape: list[int] = facts["shape"]
        self.varies = -1 in self.shape[1:]
        self.facts = facts

    def check(self, entry: JsonObject) -> list[int]:
        """Check a request's datatype and shape, and return the shape."""
        name, shape, own = self.name, entry.get("shape"), self.shape
        if (given := entry.get("datatype")) != self.datatype.name:
            raise HTTPError(
                f"{name} has datatype {short_repr(given)}; expected {self.datatype.name}"
            )
        if type(shape) is not list or len(shape) != len(own):
            raise HTTPError(f"{name} has shape {short_repr(shape)}; expected {own}, rows first")
        for length, wanted in zip(shape, own, strict=True):
            if type(length) is not int or not (
                0 < length < 1 << 63 if wanted < 0 else length == wanted
            ):
                raise HTTPError(f"{name} has shape {short_repr(shape)}; expected {own}, rows first")
        return shape

    @property
    def sample_value(self) -> Any:
        """A value that the model took when it was warmed up."""
        if self.datatype.dtype == TEXT:
            return SAMPLE_TEXT
        return bool(self.facts["fill"]) if self.datatype.name == "BOOL" else self.facts["fill"]

    def sample(self, shape: tuple[int, ...]) -> RawTensor:
        count = math.prod(shape)
        if self.datatype.dtype == TEXT:
            return RawTensor(TEXT, shape, b"", [SAMPLE_TEXT.encode()] * count)
        value = packed(self.name, self.datatype, [self.sample_value])
        return RawTensor(self.datatype.dtype, shape, value * count)
