"""The framing on every channel. A frame is two lengths, a JSON object, and then raw bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping
from typing import Any

JsonObject = dict[str, Any]

MAX_FRAME_BYTES = 256 << 20
LENGTHS = struct.Struct(">II")


class BrokenFrame(EOFError):
    """The stream holds something that is not a frame, so nothing after it can be trusted."""


def encode_frame(message: Mapping[str, object], blob: bytes = b"") -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return LENGTHS.pack(len(text), len(blob)) + text + blob


def read_frame(receive: Callable[[int], bytes]) -> tuple[Any, bytes]:
    """Return the next frame's JSON object and bytes. The caller declares the object's type.

    `receive(n)` returns up to n bytes, or none at the end of the stream, which raises EOFError.
    """
    text_length, blob_length = LENGTHS.unpack(read_exactly(receive, LENGTHS.size))
    if text_length + blob_length > MAX_FRAME_BYTES:
        raise BrokenFrame("the stream holds something other than frames")
    try:
        message = json.loads(read_exactly(receive, text_length))
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise BrokenFrame("a frame is not a JSON object")
    return message, read_exactly(receive, blob_length)


def read_exactly(receive: Callable[[int], bytes], count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        part = receive(min(count - len(data), 1 << 20))
        if not part:
            raise EOFError("the stream ended")
        data += part
    return bytes(data)
