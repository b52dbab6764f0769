"""The routes of a served language model: OpenAI's API, health and metrics."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST

from dlctl.errors import DlctlError, UnavailableError
from dlctl.serving.generation import requests
from dlctl.serving.generation.pool import EnginePool
from dlctl.serving.generation.replica import EngineReply
from dlctl.serving.generation.stop_strings import StopStrings
from dlctl.serving.http.auth import Endpoint
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.incremental_decoding import run_cooperatively
from dlctl.serving.http.json_body import parse_object
from dlctl.serving.http.messages import CLIENT_LEFT, JSON_HEADERS, Request, Response
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.replica_manager import ReplicaManager

_GENERATING = (requests.CHAT, requests.COMPLETIONS)
_HEALTH = ("/health", "/v2/health/live", "/v2/health/ready")
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_MAX_JSON_BYTES = 4 << 20
"""That is about a million tokens. Parsing JSON takes many times its size, and blocks the server."""


class OpenAIRoutes:
    """The table of routes of a language model, which is served under `name`."""

    def __init__(
        self,
        name: str,
        manager: ReplicaManager[EnginePool],
        endpoint: Endpoint,
        limits: SizeLimits,
    ) -> None:
        self.limits, self.is_draining = limits, False
        self._name, self._manager, self._pool = name, manager, manager.batcher
        self._endpoint, self._decode_lock = endpoint, asyncio.Lock()
        self._has_chat_template = self._pool.replicas[0].engine["has_chat_template"]
        self._metrics = Metrics(manager)
        self._metrics.gauges["running_requests"] = (
            "Requests that an engine is generating for.",
            lambda: self._pool.running,
        )
        model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dlctl"}
        self._table: dict[str, Callable[[Request], Awaitable[Response]]] = {
            **dict.fromkeys(_GENERATING, self._generate),
            **dict.fromkeys(_HEALTH, self._health),
            "/v1/models": _always({"object": "list", "data": [model]}),
            f"/v1/models/{name}": _always(model),
            "/metrics": self._prometheus,
        }

    def check_headers(self, request: Request) -> None:
        path = request.path = request.path.rstrip("/")
        self._endpoint.access.authorize(request.headers, needs_token=path not in _HEALTH)
        if path not in self._table:
            hint = f"the base URL ends in /v1, and the model is {self._name}"
            raise HTTPError(f"there is no {short_repr(path)}; {hint}", 404)
        allowed = "POST" if path in _GENERATING else "GET"
        if request.method != allowed and (request.method, allowed) != ("HEAD", "GET"):
            raise HTTPError(f"{short_repr(path)} takes {allowed}", 405, Allow=allowed)
        request.check_size(int(request.headers.get("content-length", 0)))
        if path in _GENERATING:
            self._pool.check_capacity()

    async def handle(self, request: Request) -> Response:
        started_at, status = time.perf_counter(), CLIENT_LEFT
        try:
            if request.error:
                response = self.error_response(request.error)
            else:
                try:
                    response = await self._table[request.path](request)
                except (HTTPError, DlctlError) as error:
                    response = self.error_response(error)
            status = 0 if response.stream else response.status  # A stream counts itself.
            return response
        finally:
            if status and request.path in _GENERATING:
                self._count(status, started_at)

    def error_response(self, error: Exception) -> Response:
        return requests.error_response(error)

    async def fail_pending(self) -> None:
        await self._manager.close(0)

    async def _generate(self, request: Request) -> Response:
        started_at = time.perf_counter()
        text = await run_cooperatively(request.take_body(), self._decode_lock)
        if len(text) > _MAX_JSON_BYTES:
            raise HTTPError("the request is longer than any model's context; shorten it", 413)
        body = requests.checked_request(request.path, parse_object(text), self._name)
        if request.path == requests.CHAT and not self._has_chat_template:
            raise HTTPError(f"this model has no chat template; use {requests.COMPLETIONS}")
        try:
            orjson.dumps(body)
        except orjson.JSONEncodeError as error:
            raise HTTPError(f"the request cannot be passed on: {error}") from None
        reply = await self._start_reply(request.path, body, may_retry=True)
        stops = StopStrings(body["stop"]) if body.get("stop") else None
        try:
            if reply.status == 200 and body.get("stream"):
                return Response(b"", _STREAM_HEADERS, stream=self._events(reply, stops, started_at))
            whole = bytearray()
            while part := await reply.read():
                whole += part
        except BaseException:
            reply.close()
            raise
        if reply.status != 200:
            raise requests.engine_error(reply.status, bytes(whole))
        answer = stops.cut_reply(bytes(whole)) if stops else bytes(whole)
        return Response(requests.renamed(answer, self._name), JSON_HEADERS)

    async def _start_reply(self, path: str, body: dict[str, Any], may_retry: bool) -> EngineReply:
        """Wait until an engine begins to answer. If it is lost first, another may be tried."""
        reply = await self._pool.submit(
            path, lambda replica: requests.for_engine(body, replica.engine)
        )
        try:
            await reply.wait_for_status()
        except BaseException as error:
            reply.close()
            if not (may_retry and isinstance(error, UnavailableError)):
                raise
            return await self._start_reply(path, body, may_retry=False)
        return reply

    async def _events(
        self, reply: EngineReply, stops: StopStrings | None, started_at: float
    ) -> AsyncGenerator[bytes, None]:
        """Pass on an engine's server-sent events. Closing this generator stops the generation."""
        status, rest, last = CLIENT_LEFT, b"", b""
        try:
            while not (stops and stops.has_stopped) and (part := await reply.read()):
                events, separator, rest = (rest + part).rpartition(b"\n\n")
                if separator:
                    last = stops.cut_events(events) if stops else events
                    yield requests.renamed(last, self._name) + separator
            if not last.endswith(b"[DONE]"):  # Clients wait for it, and not all engines send it.
                yield b"data: [DONE]\n\n"
            status = 200
        except DlctlError as error:
            status, body = requests.error_body(error)
            yield b"data: " + body + b"\n\n"
        finally:
            reply.close()
            self._count(status, started_at)

    def _count(self, status: int, started_at: float) -> None:
        seconds = time.perf_counter() - started_at
        self._metrics.counts.add_status(status, seconds)
        if status == 200:
            self._metrics.counts.add_success(seconds)

    async def _health(self, request: Request) -> Response:
        if request.path.endswith("/live"):
            return Response(b'{"live":true}', JSON_HEADERS)
        is_ready = bool(self._pool.replicas) and not self.is_draining
        return Response(orjson.dumps({"ready": is_ready}), JSON_HEADERS, 200 if is_ready else 503)

    async def _prometheus(self, request: Request) -> Response:
        return Response(self._metrics.text(), {"Content-Type": CONTENT_TYPE_LATEST})


def _always(document: dict[str, Any]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        return Response(orjson.dumps(document), JSON_HEADERS)

    return answer
