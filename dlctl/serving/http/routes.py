"""Routes each HTTP request to its handler."""

from __future__ import annotations

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

import dlctl
from dlctl.errors import DlctlError, SpecError, UnavailableError
from dlctl.serving.batcher import Batcher
from dlctl.serving.errors import IndexRangeError
from dlctl.serving.http.auth import Endpoint
from dlctl.serving.http.errors import HTTPError, check_version, short_repr
from dlctl.serving.http.incremental_decoding import run_cooperatively
from dlctl.serving.http.infer_route import InferRoute
from dlctl.serving.http.json_body import SMALL_JSON_BYTES, parse_object
from dlctl.serving.http.kserve_v2 import KServeCodec, dump_json
from dlctl.serving.http.messages import CLIENT_LEFT, JSON_HEADERS, Request, Response
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.spec.units import format_size

Route = Callable[[Request, str | None], Awaitable[Response]]
"""Handles a request. The second argument is the model version in the URL, if there is one."""
_MODEL_PATH = re.compile(r"(/v2(?:/repository)?/models/)([^/]+)(?:/versions/([^/]+))?(/[a-z]+)?")
_ALL_STATS = "/v2/models/stats"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]


class Routes:
    """The table of routes, and the handlers of all routes but `infer`.

    `load` reloads the run's weights, and `unload` stops serving them.
    """

    def __init__(
        self,
        name: str,
        manager: ReplicaManager[Batcher],
        endpoint: Endpoint,
        limits: SizeLimits,
        load: Callable[[], Awaitable[object]],
        unload: Callable[[], Awaitable[object]],
    ) -> None:
        assert manager.signature
        self.codec, self.limits = KServeCodec(name, manager.signature), limits
        self.is_draining = False
        self._name, self._manager, self._endpoint = name, manager, endpoint
        self._load_model, self._unload_model = load, unload
        self._metrics, self._infer_path = Metrics(manager), f"/v2/models/{name}/infer"
        self._decode_lock = asyncio.Lock()
        self._infer = InferRoute(
            self.codec, manager, limits, self._metrics, self._decode_lock
        ).handle
        self._table: dict[str, tuple[str, Route]] = {
            "/v2": ("GET", self._server),
            "/v2/health/live": ("GET", self._live),
            "/v2/health/ready": ("GET", self._ready),
            "/v2/models/NAME": ("GET", self._model),
            "/v2/models/NAME/ready": ("GET", self._ready),
            "/v2/models/NAME/example": ("GET", self._example),
            "/v2/models/NAME/config": ("GET", self._config),
            "/v2/models/NAME/stats": ("GET", self._stats),
            _ALL_STATS: ("GET", self._stats),
            "/v2/models/NAME/infer": ("POST", self._infer),
            "/v2/repository/index": ("POST", self._index),
            "/v2/repository/models/NAME/load": ("POST", self._load),
            "/v2/repository/models/NAME/unload": ("POST", self._unload),
            "/metrics": ("GET", self._prometheus),
        }

    def check_headers(self, request: Request) -> None:
        """Raise if the headers are reason enough to reject a request, before its body is stored."""
        self._endpoint.authorize(request.headers, not request.path.startswith("/v2/health/"))
        self._find_route(request.method, request.path)
        request.check_size(int(request.headers.get("content-length", 0)))
        if request.path.endswith("/infer"):
            self._manager.batcher.check_capacity()

    async def handle(self, request: Request) -> Response:
        """Return the response to a request, and count its status if it is an inference request."""
        status, started_at = CLIENT_LEFT, time.perf_counter()
        try:
            if request.error:
                response = self.error_response(request.error)
            else:
                try:
                    route, version = self._find_route(request.method, request.path)
                    response = await route(request, version)
                except (HTTPError, DlctlError) as error:
                    response = self.error_response(error)
            status = response.status
            return response
        finally:
            if request.path.endswith("/infer"):
                self._metrics.statuses[status] += 1
                if status != 200:
                    self._metrics.statistics.failures.add(time.perf_counter() - started_at)

    def error_response(self, error: Exception) -> Response:
        """Return the JSON response for an error, with the status that its class implies."""
        if isinstance(error, HTTPError):
            return _json({"error": str(error)}, error.status, error.headers)
        body = {"error": str(error).replace("\n  ", "; ")}
        if isinstance(error, UnavailableError):
            return _json(body, 503, {"Retry-After": "1"})
        return _json(body, 400 if isinstance(error, SpecError | IndexRangeError) else 500)

    async def fail_pending(self) -> None:
        """Answer every request that is still queued or running with a 503."""
        await self._manager.close(0)

    def _find_route(self, method: str, path: str) -> tuple[Route, str | None]:
        if path == self._infer_path and method == "POST":
            return self._infer, None
        key, version = path.rstrip("/"), None
        is_all_stats = key == _ALL_STATS and self._name != "stats"
        if not is_all_stats and (found := _MODEL_PATH.fullmatch(key)):
            start, name, version, end = found.groups()
            key = f"{start}NAME{end or ''}"
            if name != self._name:
                raise HTTPError(f"there is no model {short_repr(name)}; this is {self._name}", 404)
            check_version(version, self._manager.version.number)
        if key not in self._table:
            raise HTTPError(f"there is no {short_repr(path)}; see /v2/models/{self._name}", 404)
        allowed, route = self._table[key]
        if method != allowed and (method, allowed) != ("HEAD", "GET"):
            raise HTTPError(f"{short_repr(path)} takes {allowed}", 405, Allow=allowed)
        return route, version

    async def _json_options(self, request: Request) -> dict[str, Any]:
        """Parse the small, optional JSON body of a repository route."""
        body = await run_cooperatively(request.take_body(), self._decode_lock)
        if len(body) > SMALL_JSON_BYTES:
            raise HTTPError(f"this route takes {format_size(SMALL_JSON_BYTES)} at most", 413)
        return parse_object(body) if body else {}

    async def _load(self, request: Request, _: str | None) -> Response:
        if any((await self._json_options(request)).values()):
            raise HTTPError("load takes no parameters: it reads the served run's own weights")
        await asyncio.shield(self._load_model())  # finish the update even if the client leaves
        return _json({"name": self._name, "version": str(self._manager.version.number)})

    async def _unload(self, request: Request, _: str | None) -> Response:
        await self._json_options(request)  # its only parameter concerns other models
        await asyncio.shield(self._unload_model())
        return _json({"name": self._name})

    async def _server(self, *_: object) -> Response:
        return _json({"name": "dlctl", "version": dlctl.__version__, "extensions": _EXTENSIONS})

    async def _config(self, *_: object) -> Response:
        manager = self._manager
        config = self.codec.config(manager.settings.batch_limit)
        if config["max_batch_size"] and manager.settings.inference_mode == "batched":
            config["dynamic_batching"] = {"max_queue_delay_microseconds": 0}
        kinds = Counter(
            "KIND_CPU" if slot.device == "cpu" else "KIND_GPU" for slot in manager.slots
        )
        config["instance_group"] = [{"kind": kind, "count": n} for kind, n in kinds.items()]
        return _json(config)

    async def _stats(self, *_: object) -> Response:
        return _json(self._metrics.statistics.to_json(self._name, self._manager.version.number))

    async def _live(self, *_: object) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request, _: str | None) -> Response:
        named = {"name": self._name} if request.path.startswith("/v2/models/") else {}
        return _json({**named, "ready": self._is_ready}, 200 if self._is_ready else 503)

    async def _model(self, *_: object) -> Response:
        return _json(self.codec.metadata(self._manager.version.number))

    async def _example(self, *_: object) -> Response:
        return _json(self.codec.example())

    async def _index(self, request: Request, _: str | None) -> Response:
        if (await self._json_options(request)).get("ready") and not self._is_ready:
            return _json([])
        entry = {"name": self._name, "version": str(self._manager.version.number)}
        if self._is_ready:
            return _json([entry | {"state": "READY", "reason": ""}])
        reason = "unloaded" if self._manager.is_unloaded else "no replica takes requests"
        return _json([entry | {"state": "UNAVAILABLE", "reason": reason}])

    async def _prometheus(self, *_: object) -> Response:
        return Response(self._metrics.text(), {"Content-Type": CONTENT_TYPE_LATEST})

    @property
    def _is_ready(self) -> bool:
        is_stopping = self.is_draining or self._manager.is_unloaded
        return bool(self._manager.batcher.replicas) and not is_stopping


def _json(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump_json(document), JSON_HEADERS | (headers or {}), status)
