"""Leaves the numbers of a small JSON request for a replica to parse.

For a quick model, parsing them is half of all the work. The one HTTP process would be the limit,
however many replicas there are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dlctl.protocol.frames import JsonObject
from dlctl.serving.http.datatypes import DATATYPES, Datatype, tensor_from_json
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.json_body import DATA_KEY, loads, parse_object
from dlctl.serving.tensors import UNPARSED, RawTensor

PARSE_SECONDS_PER_BYTE = 3e-9


class UnparsedNumbers(NamedTuple):
    """What stood between the brackets of an input's `data`. It has no string and no nesting."""

    text: bytearray

    def to_tensor(self, datatype: Datatype, shape: list[int]) -> RawTensor | None:
        """Return None if the count is wrong, which would shift the other rows of a batch."""
        if self.text.count(b",") + 1 != math.prod(shape):
            return None
        self.text.append(ord(","))
        return RawTensor(UNPARSED + datatype.dtype, tuple(shape), self.text)


def parse_without_numbers(body: bytearray) -> JsonObject | None:
    """Parse a request, but make each `data` an UnparsedNumbers. Return None if that cannot be."""
    parts: list[bytes | bytearray] = []
    arrays: list[UnparsedNumbers] = []
    position = 0
    while key := DATA_KEY.search(body, position):
        start = key.end()
        end = body.find(b"]", start)
        text = body[start:end]
        if end < 0 or b"[" in text or b'"' in text:
            return None
        parts += [body[position:start], b"%d" % len(arrays)]
        arrays.append(UnparsedNumbers(text))
        position = end
    try:
        document = parse_object(b"".join([*parts, body[position:]]))
    except HTTPError:
        return None
    if type(entries := document.get("inputs")) is not list or len(entries) != len(arrays):
        return None
    for number, entry in enumerate(entries):
        if type(entry) is not dict or entry.get("data") != [number]:
            return None
        entry["data"] = arrays[number]
    return document


def parse_numbers(tensor: RawTensor) -> RawTensor:
    """Parse a batch's tensor, in a replica. Which request is wrong, the server finds out later."""
    datatype = DATATYPES[tensor.dtype.removeprefix(UNPARSED)]
    numbers = loads(b"".join([b"[", memoryview(tensor.data)[:-1], b"]"]))
    parsed = tensor_from_json("an input", datatype, list(tensor.shape), numbers)
    return parsed._replace(data=bytearray(parsed.data))
