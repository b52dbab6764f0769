"""The request and the response objects of the HTTP server."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import AsyncGenerator, Mapping
from http import HTTPStatus
from typing import NamedTuple, Protocol

from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.incremental_decoding import Steps
from dlctl.serving.http.size_limits import UNCOUNTED_BYTES, SizeLimits
from dlctl.spec.units import format_size

JSON_HEADERS = {"Content-Type": "application/json"}
CLIENT_LEFT = 499  # nginx's status for a client that disconnected before the response
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_INPUT_BYTES, _STEP_OUTPUT_BYTES = 1 << 16, 1 << 20
"""The most that one step of decompression reads, and the most that it writes."""


class Request:
    """An HTTP request, whose body counts against the size limits until it has been answered."""

    __slots__ = ("_limits", "error", "headers", "keep_alive", "method", "path", "raw_body")

    def __init__(self, method: str, path: str, headers: dict[str, str], limits: SizeLimits) -> None:
        self.method, self.path, self._limits = method, path, limits
        self.headers = headers
        """The header values, by their names in lower case."""
        self.raw_body = bytearray()
        self.keep_alive = True
        self.error: Exception | None = None
        """Set if the request was rejected while it arrived. Its body is then discarded."""

    def check_size(self, size: int, stage: str = "") -> None:
        """Raise 413 if `size` is too large. `stage` is for the message, like " once unpacked"."""
        if size > (limit := self._limits.request_bytes):
            problem = f"the request is larger than {format_size(limit)} (--max-request-size){stage}"
            raise HTTPError(f"{problem}; send fewer rows of each input", 413)

    def reserve(self, size: int, stage: str = "", extra: int = 0) -> None:
        """Count the request as `size` bytes, plus `extra` for an earlier form that is still held.

        Raises if the request is too large, or if other requests have used up the budget.
        """
        if size > self._limits.request_bytes:
            self.check_size(size, stage)
        if size + extra > UNCOUNTED_BYTES:
            self._limits.requests.reserve(self, size + extra)

    def take_body(self) -> Steps[bytearray]:
        """Remove the body from the request, and return it decompressed."""
        raw, self.raw_body = self.raw_body, bytearray()
        if (encoding := self.headers.get("content-encoding", "identity").lower()) == "identity":
            return raw
        if encoding not in ("gzip", "deflate"):
            problem = f"Content-Encoding is {short_repr(encoding)}; expected gzip or deflate"
            raise HTTPError(problem, 415)
        decompressor, body, position = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray(), 0
        with contextlib.suppress(zlib.error):
            while not decompressor.eof:
                compressed = raw[position : position + _STEP_INPUT_BYTES]
                piece = decompressor.decompress(compressed, _STEP_OUTPUT_BYTES)
                if not (compressed or piece):
                    break
                position += len(compressed) - len(decompressor.unconsumed_tail)
                self.reserve(len(body) + len(piece), " once unpacked", len(raw))
                body += piece
                yield
        if not decompressor.eof:
            raise HTTPError(f"the body is not complete {encoding}, as its Content-Encoding says")
        return body


class Response(NamedTuple):
    """An HTTP response. Its body is complete in memory, unless it has a `stream`."""

    body: bytes
    headers: Mapping[str, str]
    status: int = 200
    stream: AsyncGenerator[bytes, None] | None = None

    def head(self, keep_alive: bool) -> bytes:
        """Return the status line and the headers, with the empty line that ends them."""
        lines = _STATUS_LINES[self.status]
        for name, value in self.headers.items():
            lines += f"{name}: {value}\r\n"
        lines += "Connection: keep-alive\r\n" if keep_alive else "Connection: close\r\n"
        if not self.stream:
            lines += f"Content-Length: {len(self.body)}\r\n"
        elif keep_alive:  # Otherwise closing ends the stream, which HTTP/1.0 understands too.
            lines += "Transfer-Encoding: chunked\r\n"
        return f"{lines}\r\n".encode()


class RouteTable(Protocol):
    """What a connection needs of a server's routes. `BaseRoutes` documents each member."""

    limits: SizeLimits
    is_draining: bool

    def check_headers(self, request: Request) -> None: ...
    async def handle(self, request: Request) -> Response: ...
    def error_response(self, error: Exception) -> Response: ...
    async def fail_pending(self) -> None: ...
