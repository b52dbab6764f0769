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
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.refusal import Refusal
from dlctl.serving.http.routes import Routes, error_response

_MOST_HEAD_BYTES = 1 << 16


class Connection(asyncio.Protocol):
    """Requests are answered in order. `everyone` holds it for as long as it is open."""

    def __init__(self, routes: Routes, most_bytes: int, everyone: set[Connection]) -> None:
        self.quiet_turns = 0
        self._routes, self._most_bytes, self._everyone = routes, most_bytes, everyone
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._head_bytes = b"", 0
        self._headers: dict[str, str] = {}
        self._arriving: Request | None = None
        self._waiting: deque[Request] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._is_backed_up = False

    @property
    def is_answering(self) -> bool:
        return self._answering is not None

    @property
    def is_idle(self) -> bool:
        is_receiving = self._url or self._arriving
        return not (is_receiving or self._answering or self._transport.get_write_buffer_size())

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._everyone.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._everyone.discard(self)
        self._waiting.clear()
        self._arriving = None
        if self._answering:
            self._answering.cancel()

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self._answer_next()

    def data_received(self, data: bytes) -> None:
        self.quiet_turns = 0
        if self._arriving is None:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse_stream(Refusal(f"this is not an HTTP/1.1 request: {error}"))
        else:
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse_stream(Refusal("the request's headers are too large", 431))

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # and not a trailer
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        path = unquote(self._url.partition(b"?")[0].decode(errors="replace"))
        request = Request(self._parser.get_method().decode(), path, self._headers, self._most_bytes)
        request.keeps_alive = self._parser.should_keep_alive()
        self._url, self._headers, self._head_bytes, self._arriving = b"", {}, 0, request
        try:
            self._routes.admit(request)
        except (Refusal, DlctlError) as refusal:
            request.keeps_alive &= "expect" not in request.headers  # its body may never come
            self._refuse(request, refusal)
        else:
            if "expect" in request.headers and not self._answering:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        if (request := self._arriving) and not request.refusal:
            request.parts.append(part)
            request.room -= len(part)
            if request.room < 0:
                self._refuse(request, request.too_large())

    def on_message_complete(self) -> None:
        request, self._arriving = self._arriving, None
        if request and not request.refusal:
            self._take(request)

    def _refuse(self, request: Request, refusal: Exception) -> None:
        """At once. The rest of its body is read and dropped."""
        request.refusal, request.parts = refusal.with_traceback(None), []
        self._take(request)

    def _refuse_stream(self, refusal: Refusal) -> None:
        request = Request("", "", {}, 0)
        request.keeps_alive, self._arriving = False, None
        self._refuse(request, refusal)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2, and the parser then stops before the body."""
        if self._headers.pop("upgrade", None) is None:
            return self._refuse_stream(Refusal("this is no proxy", 405))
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
            self._answering = asyncio.create_task(self._answer(self._waiting.popleft()))
            if not self._waiting:
                self._transport.resume_reading()

    async def _answer(self, request: Request) -> None:
        try:
            response = await self._routes.answer(request)
        except Exception:
            logging.getLogger("dlctl").exception("a request could not be answered")
            response = error_response(Refusal("dlctl failed on this request; see its output", 500))
        self._send(request, response)

    def _send(self, request: Request, response: Response) -> None:
        keeps_alive = request.keeps_alive and not self._routes.is_draining
        self._answering, self.quiet_turns = None, 0
        if self._transport.is_closing():
            return
        self._transport.write(
            response.head(keeps_alive) + response.body * (request.method != "HEAD")
        )
        if keeps_alive:
            self._answer_next()
        elif self._arriving is request:  # closing on unread bytes could lose it the answer
            self._transport.write_eof()
        else:
            self._transport.close()
