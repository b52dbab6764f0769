"""Answers each HTTP request."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

import dlctl
from dlctl.errors import DlctlError, SpecError, UnavailableError
from dlctl.serving.engine import Engine
from dlctl.serving.http.access import Access
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.protocol import JSON_LENGTH, Protocol, as_json, parse_object
from dlctl.serving.http.refusal import Refusal, shown
from dlctl.spec.units import format_size

Route = Callable[[web.BaseRequest, str | None], Awaitable[web.Response]]
_OF_A_MODEL = re.compile(r"(/v2(?:/repository)?/models/)([^/]+)(?:/versions/([^/]+))?(/[a-z]+)?")
_CLIENT_LEFT = 499
_JSON = {"Content-Type": "application/json"}


class Routes:
    """`reload` takes up the served run's weights anew."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        access: Access,
        reload: Callable[[], Awaitable[object]],
        most_bytes: int,
    ) -> None:
        assert engine.signature
        self.protocol = Protocol(name, engine.signature)
        self.is_draining, self.under_way = False, 0
        self._name, self._engine, self._access = name, engine, access
        self._reload, self._most_bytes = reload, most_bytes
        self._metrics = Metrics(engine)
        self._table: dict[str, tuple[str, Route]] = {
            "/v2": ("GET", self._server),
            "/v2/health/live": ("GET", self._live),
            "/v2/health/ready": ("GET", self._ready),
            "/v2/models/NAME": ("GET", self._model),
            "/v2/models/NAME/ready": ("GET", self._ready),
            "/v2/models/NAME/example": ("GET", self._example),
            "/v2/models/NAME/infer": ("POST", self._infer),
            "/v2/repository/index": ("POST", self._index),
            "/v2/repository/models/NAME/load": ("POST", self._load),
            "/metrics": ("GET", self._prometheus),
        }

    async def answer(self, request: web.BaseRequest) -> web.Response:
        self.under_way += 1
        path, status = request.path, _CLIENT_LEFT
        try:
            try:
                self._access.check(request.headers, not path.startswith("/v2/health/"))
                route, version = self._find(request.method, path)
                response = await route(request, version)
            except (Refusal, DlctlError) as error:
                response = _error(error)
            if self.is_draining:
                response.force_close()
            status = response.status
            return response
        finally:
            self.under_way -= 1
            if path.endswith("/infer"):
                self._metrics.statuses[status] += 1

    def _find(self, method: str, path: str) -> tuple[Route, str | None]:
        key, version = path.rstrip("/"), None
        if found := _OF_A_MODEL.fullmatch(key):
            start, name, version, end = found.groups()
            key = f"{start}NAME{end or ''}"
            if name != self._name:
                raise Refusal(f"there is no model {shown(name)}; this is {self._name}", 404)
            _check_version(version, self._engine.version.number)
        if key not in self._table:
            raise Refusal(f"there is no {shown(path)}; see /v2/models/{self._name}", 404)
        allowed, route = self._table[key]
        if method != allowed and (method, allowed) != ("HEAD", "GET"):
            raise Refusal(f"{shown(path)} takes {allowed}", 405, Allow=allowed)
        return route, version

    async def _infer(self, request: web.BaseRequest, version: str | None) -> web.Response:
        began, batcher = time.perf_counter(), self._engine.batcher
        batcher.check_room()  # before any time or memory goes into it
        asked = self.protocol.read(await self._body(request), request.headers.get(JSON_LENGTH))
        answer = await batcher.submit(asked.inputs)
        _check_version(version, answer.version)
        body, json_length = self.protocol.write(asked, answer)
        self._metrics.seconds.observe(time.perf_counter() - began)
        if json_length is None:
            return web.Response(body=body, headers=_JSON)
        return web.Response(body=body, headers={JSON_LENGTH: str(json_length)})

    async def _body(self, request: web.BaseRequest) -> bytes:
        try:
            if (request.content_length or 0) <= self._most_bytes:
                if "Expect" in request.headers and request.transport:
                    request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                parts, room = [], self._most_bytes
                while room >= 0 and (part := await request.content.readany()):
                    parts.append(part)
                    room -= len(part)
                if room >= 0:
                    return b"".join(parts)
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refusal("the body is cut short, or not in its Content-Encoding") from None
        limit = f"{format_size(self._most_bytes)} (--max-request-size)"
        raise Refusal(f"the request is larger than {limit}; send fewer rows of each input", 413)

    async def _load(self, request: web.BaseRequest, _: str | None) -> web.Response:
        if (body := await self._body(request)) and any(parse_object(body).values()):
            raise Refusal("load takes no parameters: it reads the served run's own weights")
        await asyncio.shield(self._reload())  # half an update is of use to no one
        return _json({"name": self._name, "version": str(self._engine.version.number)})

    async def _server(self, *_: object) -> web.Response:
        extensions = ["binary_tensor_data", "model_repository"]
        return _json({"name": "dlctl", "version": dlctl.__version__, "extensions": extensions})

    async def _live(self, *_: object) -> web.Response:
        return _json({"live": True})

    async def _ready(self, request: web.BaseRequest, _: str | None) -> web.Response:
        named = {"name": self._name} if request.path.startswith("/v2/models/") else {}
        return _json({**named, "ready": self._is_ready}, 200 if self._is_ready else 503)

    async def _model(self, *_: object) -> web.Response:
        return _json(self.protocol.metadata(self._engine.version.number))

    async def _example(self, *_: object) -> web.Response:
        return _json(self.protocol.example())

    async def _index(self, *_: object) -> web.Response:
        state, version = "READY" if self._is_ready else "UNAVAILABLE", self._engine.version.number
        return _json([{"name": self._name, "version": str(version), "state": state}])

    async def _prometheus(self, *_: object) -> web.Response:
        return web.Response(
            body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    @property
    def _is_ready(self) -> bool:
        return bool(self._engine.batcher.replicas) and not self.is_draining


def _check_version(wanted: str | None, served: int) -> None:
    if wanted is not None and wanted != str(served):
        raise Refusal(f"version {shown(wanted)} is not served; version {served} is", 404)


def _json(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=as_json(document), status=status, headers=_JSON | (headers or {}))


def _error(error: Refusal | DlctlError) -> web.Response:
    if isinstance(error, Refusal):
        return _json({"error": str(error)}, error.status, error.headers)
    said = {"error": "; ".join([error.message, *error.hints])}
    if isinstance(error, UnavailableError):
        return _json(said, 503, {"Retry-After": "1"})
    return _json(said, 400 if isinstance(error, SpecError) else 500)
