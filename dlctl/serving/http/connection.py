"""One client's HTTP/1.1 connection, on llhttp.

A web framework would take as long for a request as all the rest does for a small model.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from urllib.parse import unquote

import httptools

from dlctl.errors import DlctlError
from dlctl.serving.http.connection_limits import Clients
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.routes import Routes, error_response

_MOST_HEAD_BYTES = 1 << 16


class Connection(asyncio.Protocol):
    """One client's connection. Its requests are answered in order."""

    def __init__(self, routes: Routes, clients: Clients) -> None:
        self.silent_seconds = 0
        self._routes, self._limits, self._clients = routes, routes.limits, clients
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._head_bytes = b"", 0
        self._headers: dict[str, str] = {}
        self._arriving: Request | None = None
        self._waiting: deque[Request] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._current: Request | None = None
        """The request that is being answered, or whose reply the client has yet to read."""
        self._is_backed_up = False

    @property
    def is_answering(self) -> bool:
        return self._answering is not None

    @property
    def owes_reply(self) -> bool:
        return bool(self._answering or self._transport.get_write_buffer_size())

    @property
    def is_receiving(self) -> bool:
        """Whether it only waits for the rest of a request."""
        return bool(self._url or self._arriving) and not self.owes_reply

    def abort(self) -> None:
        self._transport.abort()

    def turn_away(self, problem: str, status: int) -> None:
        """Send an error without waiting for a whole request, and close."""
        if not (self._transport.is_closing() or (self._arriving and self._arriving.refusal)):
            headers = {"Retry_After": "1"} if status == 503 else {}
            response = error_response(HTTPError(problem, status, **headers))
            self._transport.write(response.head(keeps_alive=False) + response.body)
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        if not self._clients.admit(self):
            self.turn_away("the server has too many open connections; try again later", 503)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.connections.discard(self)
        for request in (self._arriving, self._current, *self._waiting):
            self._limits.release(request)
        self._waiting.clear()
        self._arriving = self._current = None
        if self._answering:
            self._answering.cancel()

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        if not self._answering:
            self._limits.release(self._current)
        self._answer_next()

    def data_received(self, data: bytes) -> None:
        self.silent_seconds = 0
        self._head_bytes += len(data)  # trailers count too
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse_stream(HTTPError(f"this is not an HTTP/1.1 request: {error}"))
        else:
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse_stream(HTTPError("the request's headers are too large", 431))

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # and not a trailer
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        path = unquote(self._url.partition(b"?")[0].decode(errors="replace"))
        request = Request(self._parser.get_method().decode(), path, self._headers, self._limits)
        request.keeps_alive = self._parser.should_keep_alive()
        self._url, self._headers, self._head_bytes, self._arriving = b"", {}, 0, request
        try:
            self._routes.admit(request)
        except (HTTPError, DlctlError) as refusal:
            request.keeps_alive &= "expect" not in request.headers  # its body may never come
            self._refuse(request, refusal)
        else:
            if "expect" in request.headers and not self._answering:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if (request := self._arriving) and not request.refusal:
            try:
                request.make_room(len(request.received) + len(part))
            except (HTTPError, DlctlError) as refusal:
                self._refuse(request, refusal)
            else:
                request.received += part

    def on_message_complete(self) -> None:
        request, self._arriving = self._arriving, None
        if request and not request.refusal:
            self._take(request)

    def _refuse(self, request: Request, refusal: Exception) -> None:
        """At once. The rest of its body is read and dropped."""
        request.refusal, request.received = refusal.with_traceback(None), bytearray()
        self._limits.release(request)
        self._take(request)

    def _refuse_stream(self, refusal: HTTPError) -> None:
        self._limits.release(self._arriving)
        request = Request("", "", {}, self._limits)
        request.keeps_alive, self._arriving = False, None
        self._refuse(request, refusal)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2, and the parser then stops before the body."""
        if self._headers.pop("upgrade", None) is None:
            return self._refuse_stream(HTTPError("this is no proxy", 405))
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        head = b"%s %s HTTP/1.1\r\n" % (self._parser.get_method(), self._url)
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        return self.data_received(head + lines.encode("latin-1") + b"\r\n" + rest)

    def _take(self, request: Request) -> None:
        self._waiting.append(request)
        if self._answering or self._is_backed_up:
            self._transport.pause_reading()
        self._answer_next()

    def _answer_next(self) -> None:
        if self._waiting and not (self._answering or self._is_backed_up):
            self._current = self._waiting.popleft()
            self._answering = asyncio.create_task(self._answer(self._current))
            if not self._waiting:
                self._transport.resume_reading()

    async def _answer(self, request: Request) -> None:
        try:
            response = await self._routes.answer(request)
        except Exception:
            logging.getLogger("dlctl").exception("a request could not be answered")
            response = error_response(
                HTTPError("dlctl failed on this request; see its output", 500)
            )
        self._send(request, response)

    def _send(self, request: Request, response: Response) -> None:
        keeps_alive = request.keeps_alive and not self._routes.is_draining
        self._answering, self.silent_seconds = None, 0
        if self._transport.is_closing():
            return
        self._transport.write(
            response.head(keeps_alive) + response.body * (request.method != "HEAD")
        )
        if not self._is_backed_up:
            self._limits.release(request)
        if keeps_alive:
            self._answer_next()
        elif self._arriving is request:  # closing on unread bytes could lose it the answer
            self._transport.write_eof()
        else:
            self._transport.close()
