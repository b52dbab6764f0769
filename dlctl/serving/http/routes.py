"""Routes each HTTP request to its handler."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

import dlctl
from dlctl.serving.batcher import Batcher
from dlctl.serving.http.auth import Endpoint
from dlctl.serving.http.base_routes import BaseRoutes, Route, json_response
from dlctl.serving.http.errors import HTTPError, check_version, short_repr
from dlctl.serving.http.incremental_decoding import run_cooperatively
from dlctl.serving.http.json_body import SMALL_JSON_BYTES, parse_object
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.spec.units import format_size

_MODEL_PATH = re.compile(r"(/v2(?:/repository)?/models/)([^/]+)(?:/versions/([^/]+))?(/[a-z]+)?")
_ALL_STATS = "/v2/models/stats"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]


class Routes(BaseRoutes):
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
        self.metrics = Metrics(manager)
        submit, counts = manager.batcher.submit, self.metrics.counts
        super().__init__(name, manager.signature, endpoint.access, limits, submit, counts)
        self._name, self._manager = name, manager
        self._load_model, self._unload_model = load, unload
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
        super().check_headers(request)
        if request.path.endswith("/infer"):
            self._manager.batcher.check_capacity()

    async def fail_pending(self) -> None:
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
        return json_response({"name": self._name, "version": str(self._manager.version.number)})

    async def _unload(self, request: Request, _: str | None) -> Response:
        await self._json_options(request)  # its only parameter concerns other models
        await asyncio.shield(self._unload_model())
        return json_response({"name": self._name})

    async def _server(self, *_: object) -> Response:
        return json_response(
            {"name": "dlctl", "version": dlctl.__version__, "extensions": _EXTENSIONS}
        )

    async def _config(self, *_: object) -> Response:
        manager = self._manager
        config = self.codec.config(manager.settings.batch_limit)
        if config["max_batch_size"] and manager.settings.inference_mode == "batched":
            config["dynamic_batching"] = {"max_queue_delay_microseconds": 0}
        kinds = Counter(
            "KIND_CPU" if slot.device == "cpu" else "KIND_GPU" for slot in manager.slots
        )
        config["instance_group"] = [{"kind": kind, "count": n} for kind, n in kinds.items()]
        return json_response(config)

    async def _stats(self, *_: object) -> Response:
        metrics, version = self.metrics, self._manager.version.number
        return json_response(metrics.statistics.to_json(self._name, version, metrics.totals()))

    async def _live(self, *_: object) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request, _: str | None) -> Response:
        named = {"name": self._name} if request.path.startswith("/v2/models/") else {}
        return json_response({**named, "ready": self._is_ready}, 200 if self._is_ready else 503)

    async def _model(self, *_: object) -> Response:
        return json_response(self.codec.metadata(self._manager.version.number))

    async def _example(self, *_: object) -> Response:
        return json_response(self.codec.example())

    async def _index(self, request: Request, _: str | None) -> Response:
        if (await self._json_options(request)).get("ready") and not self._is_ready:
            return json_response([])
        entry = {"name": self._name, "version": str(self._manager.version.number)}
        if self._is_ready:
            return json_response([entry | {"state": "READY", "reason": ""}])
        reason = "unloaded" if self._manager.is_unloaded else "no replica takes requests"
        return json_response([entry | {"state": "UNAVAILABLE", "reason": reason}])

    async def _prometheus(self, *_: object) -> Response:
        return Response(self.metrics.text(), {"Content-Type": CONTENT_TYPE_LATEST})

    @property
    def _is_ready(self) -> bool:
        is_stopping = self.is_draining or self._manager.is_unloaded
        return bool(self._manager.batcher.replicas) and not is_stopping
