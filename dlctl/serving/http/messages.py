"""An HTTP request and its response."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from dlctl.serving.http.refusal import Refusal, shown
from dlctl.spec.units import format_size

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Request:
    __slots__ = ("_most", "headers", "keeps_alive", "method", "parts", "path", "refusal", "room")

    def __init__(self, method: str, path: str, headers: dict[str, str], most_bytes: int) -> None:
        self.method, self.path = method, path
        self.headers = headers
        """By their names in lower case."""
        self.parts: list[bytes] = []
        self.room = self._most = most_bytes
        self.keeps_alive = True
        self.refusal: Exception | None = None
        """Why its body was not kept."""

    def body(self) -> bytes:
        data, self.parts = b"".join(self.parts), []
        if (packing := self.headers.get("content-encoding", "identity").lower()) == "identity":
            return data
        if packing not in ("gzip", "deflate"):
            raise Refusal(f"Content-Encoding is {shown(packing)}; expected gzip or deflate", 415)
        unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            data = unpacker.decompress(data, self._most + 1)
        except zlib.error:
            data = b""
        if len(data) > self._most:
            raise self.too_large()
        if not unpacker.eof:
            raise Refusal(f"the body is not whole {packing}, as its Content-Encoding says")
        return data

    def too_large(self) -> Refusal:
        limit = f"{format_size(self._most)} (--max-request-size)"
        return Refusal(f"the request is larger than {limit}; send fewer rows of each input", 413)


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
