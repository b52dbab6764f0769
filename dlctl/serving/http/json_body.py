"""Parses a request's JSON in bounded time and memory.

Parsed in one call, 64 MiB of `0,0,0` or `[],[],[]` takes seconds and over a gigabyte. So the
number arrays of a large body are cut out first, and are later decoded into tensors piece by piece.
"""

from __future__ import annotations

import json
import math
import re
import secrets
from typing import Any, NamedTuple

import orjson

from dlctl.protocol.frames import JsonObject
from dlctl.serving.http.datatypes import Datatype, nesting_error, pack_values, wrong_count_error
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.incremental_decoding import Steps
from dlctl.serving.tensors import Bytes
from dlctl.spec.units import format_size

SMALL_JSON_BYTES = 1 << 18
"""JSON up to this size is parsed in one call."""
_PIECE_BYTES, _SCAN_BYTES = 1 << 16, 1 << 20
_MAX_ARRAYS = 1000
_MAX_OTHER_VALUES, _MAX_OTHER_BYTES = 250_000, 8 << 20
"""The limits on everything but the number arrays, because that part is parsed in one call."""
_WHITESPACE = b" \t\r\n"
# This cannot match inside a string, where the second quote would follow a backslash.
_DATA_KEY, _MAX_KEY_BYTES = re.compile(rb'"data"\s{0,64}:\s{0,64}\['), 136
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_ALL_BUT_NESTING = bytes(set(range(256)) - set(b"[],"))


class NumberArray(NamedTuple):
    """The unparsed `data` of one input: `body[start:end]`, with its outer brackets."""

    body: bytearray
    start: int
    end: int

    def decode(self, name: str, datatype: Datatype, shape: list[int]) -> Steps[Bytes]:
        """Return the tensor's bytes. The array is either flat or nested to match the shape."""
        count, decoded, data = math.prod(shape), 0, bytearray()
        position, end = self.start + 1, self.end - 1
        is_nested = self.body.find(b"[", position, end) >= 0
        nesting, checked = self._expected_nesting(name, shape) if is_nested else b"", 0
        while position <= end:
            cut = self.body.find(b",", position + _PIECE_BYTES, end)
            cut = end if cut < 0 else cut
            if cut - position > 2 * _PIECE_BYTES:
                raise HTTPError(f"{name}: its data is not a list of numbers")
            piece, position = bytes(self.body[position:cut]), cut + 1
            if is_nested:
                found = piece.translate(None, _ALL_BUT_NESTING) + b","
                if not nesting.startswith(found, checked) or _has_missing_value(piece):
                    raise nesting_error(name, shape)
                piece, checked = piece.translate(_BRACKETS_TO_SPACES), checked + len(found)
            if not (values := _loads(b"[%b]" % piece)) and (decoded or position <= end):
                raise HTTPError(f"the body is not JSON: the data of {name} has a stray comma")
            if decoded + len(values) <= count:
                data += pack_values(name, datatype, values, first_index=decoded)
            decoded += len(values)
            yield
        if decoded != count:
            raise wrong_count_error(name, shape, decoded)
        if checked != len(nesting):
            raise nesting_error(name, shape)
        return memoryview(data)

    def _expected_nesting(self, name: str, shape: list[int]) -> bytes:
        """Return the inner brackets and commas of an array of this shape, with a final comma."""
        items = b","
        for depth, length in enumerate(reversed(shape)):
            item = b"[%b]," % items[:-1] if depth else items
            if len(item) * length > self.end - self.start:
                raise nesting_error(name, shape)
            items = item * length
        return items


def parse_object(text: Bytes) -> JsonObject:
    """Parse a JSON object in one call."""
    if type(document := _loads(text)) is not dict:
        raise HTTPError('the body is not a JSON object; expected {"inputs": [...]}')
    return document


def parse_large_object(body: bytearray, end: int) -> Steps[JsonObject]:
    """Parse `body[:end]`, leaving each input's array of numbers as a NumberArray."""
    arrays: dict[str, NumberArray] = {}
    parts: list[Bytes] = []
    position = values = size = 0
    end = yield from _end_of_content(body, end)
    for array in [*(yield from _find_arrays(body, end)), None]:
        stop = array.start if array else end
        if (size := size + stop - position) > _MAX_OTHER_BYTES:
            raise _too_large_error(format_size(_MAX_OTHER_BYTES))
        for mark in b",[{":
            if (values := values + body.count(mark, position, stop)) > _MAX_OTHER_VALUES:
                raise _too_large_error(f"{_MAX_OTHER_VALUES:,} values")
            yield
        parts.append(memoryview(body)[position:stop])
        if array:
            arrays[placeholder := secrets.token_hex()] = array
            parts.append(b'"%b"' % placeholder.encode())
            position = array.end
    document = parse_object(b"".join(parts))
    entries = document.get("inputs")
    for entry in entries if type(entries) is list else ():
        if type(entry) is dict and type(data := entry.get("data")) is str:
            entry["data"] = arrays.get(data, data)
    return document


def _too_large_error(limit: str) -> HTTPError:
    problem = f"the JSON has over {limit} besides its tensors' numbers"
    return HTTPError(f"{problem}; send fewer rows, or send them as binary", 413)


def _end_of_content(body: bytearray, end: int) -> Steps[int]:
    """Return where the whitespace at the end begins."""
    while end and body[end - 1] in _WHITESPACE:
        start = max(0, end - _SCAN_BYTES)
        end = start + len(body[start:end].rstrip(_WHITESPACE))
        yield
    return end


def _find_arrays(body: bytearray, end: int) -> Steps[list[NumberArray]]:
    """Locate the arrays of numbers that follow a "data" key, without parsing them."""
    arrays: list[NumberArray] = []
    position = keys = 0
    while position < end and keys < _MAX_ARRAYS:
        key = _DATA_KEY.search(body, position, min(end, position + _SCAN_BYTES + _MAX_KEY_BYTES))
        if key:
            # An array of numbers ends before the next key, or before the end of its object.
            start, stop, keys = key.end() - 1, end, keys + 1
            for mark in b'"}':
                if (found := body.find(mark, start, stop)) >= 0:
                    stop = found
            if (last := body.rfind(b"]", start, stop)) >= 0:
                arrays.append(NumberArray(body, start, last + 1))
        position = stop if key else position + _SCAN_BYTES
        yield
    return arrays


def _has_missing_value(piece: bytes) -> bool:
    tight = b",%b," % piece.translate(None, _WHITESPACE)
    return any(pair in tight for pair in (b"[,", b",]", b"[]"))


def _loads(text: Bytes) -> Any:
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            return json.loads(bytes(text))  # some clients write a bare NaN, which orjson refuses
    except (ValueError, RecursionError) as error:
        raise HTTPError(f"the body is not JSON: {str(error)[:200]}") from None
