"""One input of the served model: which tensors a request may give for it."""

from __future__ import annotations

import math
from typing import Any

from dlctl.agent.frames import Message
from dlctl.serving.http.datatypes import DATATYPES, packed
from dlctl.serving.http.refusal import Refusal, shown
from dlctl.serving.tensors import RawTensor
from dlctl.spec.example import SAMPLE_TEXT, TEXT


class Input:
    """`facts` is the input's entry in the model's signature."""

    def __init__(self, facts: Message) -> None:
        self.key: str = facts["key"]
        self.name = f"input_{self.key}" if self.key.isdigit() else self.key
        self.datatype = DATATYPES[facts["dtype"]]
        self.shape: list[int] = facts["shape"]
        self.varies = -1 in self.shape[1:]
        self.facts = facts

    def check(self, entry: Message) -> list[int]:
        """Check a request's datatype and shape, and return the shape."""
        name, shape, own = self.name, entry.get("shape"), self.shape
        if (given := entry.get("datatype")) != self.datatype.name:
            raise Refusal(f"{name} has datatype {shown(given)}; expected {self.datatype.name}")
        if type(shape) is not list or len(shape) != len(own):
            raise Refusal(f"{name} has shape {shown(shape)}; expected {own}, rows first")
        for length, wanted in zip(shape, own, strict=True):
            if type(length) is not int or not (
                0 < length < 1 << 63 if wanted < 0 else length == wanted
            ):
                raise Refusal(f"{name} has shape {shown(shape)}; expected {own}, rows first")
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
