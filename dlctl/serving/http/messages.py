"""An HTTP request and its response."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.incremental import Steps
from dlctl.serving.http.size_limits import UNCOUNTED_BYTES, SizeLimits
from dlctl.spec.units import format_size

JSON_HEADERS = {"Content-Type": "application/json"}
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_PACKED_BYTES, _UNPACKED_BYTES = 1 << 16, 1 << 20
"""The most that one step of unpacking reads, and writes."""


class Request:
    """An HTTP request, whose body counts against the limits until it has been answered."""

    __slots__ = ("_limits", "headers", "keeps_alive", "method", "path", "received", "refusal")

    def __init__(self, method: str, path: str, headers: dict[str, str], limits: SizeLimits) -> None:
        self.method, self.path, self._limits = method, path, limits
        self.headers = headers
        """By their names in lower case."""
        self.received = bytearray()
        self.keeps_alive = True
        self.refusal: Exception | None = None
        """Why its body was not kept."""

    def check_size(self, size: int, form: str = "") -> None:
        if size > (most := self._limits.request_bytes):
            problem = f"the request is larger than {format_size(most)} (--max-request-size){form}"
            raise HTTPError(f"{problem}; send fewer rows of each input", 413)

    def make_room(self, size: int, form: str = "", beside: int = 0) -> None:
        """Count the request as `size` bytes, and `beside` more for the form that it had before.

        Raises if it is too large, or if other requests have taken the room.
        """
        self.check_size(size, form)
        if size + beside > UNCOUNTED_BYTES:
            self._limits.requests.hold(self, size + beside)

    def take_body(self) -> Steps[bytearray]:
        """Hand over the body, unpacked."""
        data, self.received = self.received, bytearray()
        if (packing := self.headers.get("content-encoding", "identity").lower()) == "identity":
            return data
        if packing not in ("gzip", "deflate"):
            raise HTTPError(
                f"Content-Encoding is {short_repr(packing)}; expected gzip or deflate", 415
            )
        unpacker, body, position = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray(), 0
        with contextlib.suppress(zlib.error):
            while not unpacker.eof:
                packed = data[position : position + _PACKED_BYTES]
                piece = unpacker.decompress(packed, _UNPACKED_BYTES)
                if not (packed or piece):
                    break
                position += len(packed) - len(unpacker.unconsumed_tail)
                self.make_room(len(body) + len(piece), " once unpacked", len(data))
                body += piece
                yield
        if not unpacker.eof:
            raise HTTPError(f"the body is not whole {packing}, as its Content-Encoding says")
        return body


class Response(NamedTuple):
    body: bytes
    headers: Mapping[str, str]
    status: int = 200

    def head(self, keeps_alive: bool) -> bytes:
        lines = "".join([f"{name}: {value}\r\n" for name, value in self.headers.items()])
        lines += f"Connection: {'keep-alive' if keeps_alive else 'close'}\r\n"
        return (
            f"{_STATUS_LINES[self.status]}{lines}Content-Length: {len(self.body)}\r\n\r\n".encode()
        )
