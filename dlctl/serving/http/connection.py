"""Parses and answers the requests on one HTTP/1.1 connection, with llhttp (httptools).

There is no web framework, because for a small model, a framework would take as long for a request
as everything else does.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncGenerator
from urllib.parse import unquote

import httptools

from dlctl.errors import DlctlError
from dlctl.serving.http.connection_limits import ConnectionLimiter
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.messages import Request, Response, RouteTable

_log = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 1 << 16
_STALLED_SECONDS = 60
"""A client that reads nothing of a stream for this long is disconnected."""


class HTTPConnection(asyncio.Protocol):
    """One client's connection, whose requests are answered one at a time, in order.

    asyncio calls the methods from `connection_made` to `data_received`, and the parser calls the
    `on_` methods.
    """

    def __init__(self, routes: RouteTable, limiter: ConnectionLimiter) -> None:
        self.silent_seconds = 0
        self._routes, self._limits, self._limiter = routes, routes.limits, limiter
        self._parser, self._loop = httptools.HttpRequestParser(self), asyncio.get_running_loop()
        self._url, self._header_bytes = b"", 0
        self._headers: dict[str, str] = {}
        self._incoming: Request | None = None
        self._queued: deque[Request] = deque()
        self._handler: asyncio.Task[None] | None = None
        self._current: Request | None = None
        """The request that is being answered, or whose reply the client has yet to read."""
        self._is_write_paused = False
        self._resumed = asyncio.Event()

    @property
    def is_answering(self) -> bool:
        return self._handler is not None

    @property
    def owes_reply(self) -> bool:
        return bool(self._handler or self._transport.get_write_buffer_size())

    @property
    def is_receiving(self) -> bool:
        return bool(self._url or self._incoming) and not self.owes_reply

    def abort(self) -> None:
        self._transport.abort()

    def close_with_error(self, problem: str, status: int) -> None:
        if not (self._transport.is_closing() or (self._incoming and self._incoming.error)):
            headers = {"Retry_After": "1"} if status == 503 else {}
            response = self._routes.error_response(HTTPError(problem, status, **headers))
            self._transport.write(response.head(keep_alive=False) + response.body)
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        if not self._limiter.admit(self):
            self.close_with_error("the server has too many open connections; try again later", 503)

    def connection_lost(self, error: Exception | None) -> None:
        self._limiter.connections.discard(self)
        for request in (self._incoming, self._current, *self._queued):
            self._limits.release(request)
        self._queued.clear()
        self._incoming = self._current = None
        if self._handler:
            self._handler.cancel()

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._resumed.set()
        if not self._handler:
            self._limits.release(self._current)
        self._handle_next()

    def data_received(self, data: bytes) -> None:
        self.silent_seconds = 0
        self._header_bytes += len(data)  # trailers count too
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._reject_stream(HTTPError(f"this is not an HTTP/1.1 request: {error}"))
        else:
            if self._header_bytes > _MAX_HEADER_BYTES:
                self._reject_stream(HTTPError("the request's headers are too large", 431))

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # otherwise this is a trailer, which is ignored
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        path = self._url.decode(errors="replace").partition("?")[0]
        path = unquote(path) if "%" in path else path
        request = Request(self._parser.get_method().decode(), path, self._headers, self._limits)
        request.keep_alive = self._parser.should_keep_alive()
        self._url, self._headers, self._header_bytes, self._incoming = b"", {}, 0, request
        try:
            self._routes.check_headers(request)
        except (HTTPError, DlctlError) as error:
            request.keep_alive &= "expect" not in request.headers  # its body may never come
            self._reject(request, error)
        else:
            if "expect" in request.headers and not self._handler:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._header_bytes = 0
        if (request := self._incoming) and not request.error:
            try:
                request.reserve(len(request.raw_body) + len(part))
            except (HTTPError, DlctlError) as error:
                self._reject(request, error)
            else:
                request.raw_body += part

    def on_message_complete(self) -> None:
        request, self._incoming = self._incoming, None
        if request and not request.error:
            self._enqueue(request)

    def _reject(self, request: Request, error: Exception) -> None:
        """Queue an error response now. The rest of the request's body is read and discarded."""
        request.error, request.raw_body = error.with_traceback(None), bytearray()
        self._limits.release(request)
        self._enqueue(request)

    def _reject_stream(self, error: HTTPError) -> None:
        """Queue an error response that closes the connection, which can no longer be parsed."""
        self._limits.release(self._incoming)
        request = Request("", "", {}, self._limits)
        request.keep_alive, self._incoming = False, None
        self._reject(request, error)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without its Upgrade header.

        Java's client offers an upgrade to HTTP/2, which makes the parser stop before the body.
        """
        if self._headers.pop("upgrade", None) is None:
            return self._reject_stream(HTTPError("this server is not a proxy", 405))
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        head = b"%s %s HTTP/1.1\r\n" % (self._parser.get_method(), self._url)
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        return self.data_received(head + lines.encode("latin-1") + b"\r\n" + rest)

    def _enqueue(self, request: Request) -> None:
        self._queued.append(request)
        if self._handler or self._is_write_paused:
            self._transport.pause_reading()
        self._handle_next()

    def _handle_next(self) -> None:
        if self._queued and not (self._handler or self._is_write_paused):
            self._current = self._queued.popleft()
            self._handler = self._loop.create_task(self._handle(self._current))
            if not self._queued:
                self._transport.resume_reading()

    async def _handle(self, request: Request) -> None:
        try:
            response = await self._routes.handle(request)
        except Exception:
            _log.exception("a request could not be answered")
            response = self._routes.error_response(
                HTTPError("dlctl failed on this request; see its output", 500)
            )
        if response.stream:
            await self._stream(request, response, response.stream)
        else:
            keep_alive = request.keep_alive and not self._routes.is_draining
            body = b"" if request.method == "HEAD" else response.body
            self._finish(request, response.head(keep_alive) + body, keep_alive)

    async def _stream(
        self, request: Request, response: Response, parts: AsyncGenerator[bytes, None]
    ) -> None:
        """Send a body as it is made, no faster than the client reads it."""
        keep_alive = request.keep_alive and not self._routes.is_draining
        self._transport.write(response.head(keep_alive))
        async with contextlib.aclosing(parts):
            async for part in parts:
                if self._transport.is_closing():
                    break
                self._transport.write(b"%x\r\n%s\r\n" % (len(part), part) if keep_alive else part)
                if self._is_write_paused:
                    stalled = self._loop.call_later(_STALLED_SECONDS, self.abort)
                    self._resumed.clear()
                    await self._resumed.wait()
                    stalled.cancel()
        self._finish(request, b"0\r\n\r\n" if keep_alive else b"", keep_alive)

    def _finish(self, request: Request, last_bytes: bytes, keep_alive: bool) -> None:
        self._handler, self.silent_seconds = None, 0
        if self._transport.is_closing():
            return
        self._transport.write(last_bytes)
        if not self._is_write_paused:
            self._limits.release(request)
        if keep_alive:
            self._handle_next()
        elif self._incoming is request:  # a close with unread input could lose the response
            self._transport.write_eof()
        else:
            self._transport.close()
