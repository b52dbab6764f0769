"""Answers each HTTP request."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

import dlctl
from dlctl.errors import DlctlError, SpecError, UnavailableError
from dlctl.serving.engine import Engine
from dlctl.serving.faults import IndexRangeError
from dlctl.serving.http.access import Access
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.protocol import JSON_LENGTH, Protocol, as_json, parse_object
from dlctl.serving.http.refusal import Refusal, shown
from dlctl.spec.units import format_size

Route = Callable[[Request, str | None], Awaitable[Response]]
_OF_A_MODEL = re.compile(r"(/v2(?:/repository)?/models/)([^/]+)(?:/versions/([^/]+))?(/[a-z]+)?")
_CLIENT_LEFT = 499
_JSON_LENGTH = JSON_LENGTH.lower()
_JSON = {"Content-Type": "application/json"}


class Routes:
    """`reload` takes up the served run's weights anew."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        access: Access,
        reload: Callable[[], Awaitable[object]],
        most_reply_bytes: int,
    ) -> None:
        assert engine.signature
        self.protocol = Protocol(name, engine.signature)
        self.is_draining = False
        self._name, self._engine, self._access = name, engine, access
        self._reload, self._most_reply_bytes = reload, most_reply_bytes
        self._metrics, self._usual_path = Metrics(engine), f"/v2/models/{name}/infer"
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

    def admit(self, request: Request) -> None:
        """Raises what its head is enough to refuse it for, so that no memory goes into its body."""
        self._access.check(request.headers, not request.path.startswith("/v2/health/"))
        self._find(request.method, request.path)
        if int(request.headers.get("content-length", 0)) > request.room:
            raise request.too_large()
        if request.path.endswith("/infer"):
            self._engine.batcher.check_room()

    async def answer(self, request: Request) -> Response:
        status = _CLIENT_LEFT
        try:
            if request.refusal:
                response = error_response(request.refusal)
            else:
                try:
                    route, version = self._find(request.method, request.path)
                    response = await route(request, version)
                except (Refusal, DlctlError) as error:
                    response = error_response(error)
            status = response.status
            return response
        finally:
            if request.path.endswith("/infer"):
                self._metrics.statuses[status] += 1

    async def give_up(self) -> None:
        """All that still wait get a 503."""
        await self._engine.close(0)

    def _find(self, method: str, path: str) -> tuple[Route, str | None]:
        if path == self._usual_path and method == "POST":
            return self._infer, None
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

    async def _infer(self, request: Request, version: str | None) -> Response:
        began = time.perf_counter()
        asked = self.protocol.read(request.body(), request.headers.get(_JSON_LENGTH))
        if (size := self.protocol.reply_bytes(asked)) > self._most_reply_bytes:
            problem = f"the reply would have about {format_size(size)}"
            limit = f"{format_size(self._most_reply_bytes)} (four times --max-request-size)"
            raise Refusal(
                f"{problem}, and may have {limit}; send fewer rows, or ask for binary", 413
            )
        answer = await self._engine.batcher.submit(asked.inputs)
        _check_version(version, answer.version)
        body, json_length = await self.protocol.write(asked, answer)
        self._metrics.seconds.observe(time.perf_counter() - began)
        if json_length is None:
            return Response(body, _JSON)
        binary = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_length)}
        return Response(body, binary)

    async def _load(self, request: Request, _: str | None) -> Response:
        if (body := request.body()) and any(parse_object(body).values()):
            raise Refusal("load takes no parameters: it reads the served run's own weights")
        await asyncio.shield(self._reload())  # half an update is of use to no one
        return _json({"name": self._name, "version": str(self._engine.version.number)})

    async def _server(self, *_: object) -> Response:
        extensions = ["binary_tensor_data", "model_repository"]
        return _json({"name": "dlctl", "version": dlctl.__version__, "extensions": extensions})

    async def _live(self, *_: object) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request, _: str | None) -> Response:
        named = {"name": self._name} if request.path.startswith("/v2/models/") else {}
        return _json({**named, "ready": self._is_ready}, 200 if self._is_ready else 503)

    async def _model(self, *_: object) -> Response:
        return _json(self.protocol.metadata(self._engine.version.number))

    async def _example(self, *_: object) -> Response:
        return _json(self.protocol.example())

    async def _index(self, *_: object) -> Response:
        state, version = "READY" if self._is_ready else "UNAVAILABLE", self._engine.version.number
        return _json([{"name": self._name, "version": str(version), "state": state}])

    async def _prometheus(self, *_: object) -> Response:
        return Response(self._metrics.text(), {"Content-Type": CONTENT_TYPE_LATEST})

    @property
    def _is_ready(self) -> bool:
        return bool(self._engine.batcher.replicas) and not self.is_draining


def _check_version(wanted: str | None, served: int) -> None:
    if wanted is not None and wanted != str(served):
        raise Refusal(f"version {shown(wanted)} is not served; version {served} is", 404)


def _json(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(document), _JSON | (headers or {}), status)


def error_response(error: Exception) -> Response:
    if isinstance(error, Refusal):
        return _json({"error": str(error)}, error.status, error.headers)
    said = {"error": str(error).replace("\n  ", "; ")}
    if isinstance(error, UnavailableError):
        return _json(said, 503, {"Retry-After": "1"})
    return _json(said, 400 if isinstance(error, SpecError | IndexRangeError) else 500)
