"""The part of a server's routes that each of its HTTP processes has: inference and errors."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from dlctl.errors import DlctlError, SpecError, UnavailableError
from dlctl.protocol.serving import ModelSignature
from dlctl.serving.errors import IndexRangeError
from dlctl.serving.http.auth import AccessRules
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.infer_route import InferRoute, Submit
from dlctl.serving.http.kserve_v2 import KServeCodec, dump_json
from dlctl.serving.http.messages import CLIENT_LEFT, JSON_HEADERS, Request, Response
from dlctl.serving.http.request_counts import RequestCounts
from dlctl.serving.http.size_limits import SizeLimits

Route = Callable[[Request, str | None], Awaitable[Response]]
"""Handles a request. The second argument is the model version in the URL, if there is one."""


class BaseRoutes(ABC):
    """Authorizes requests, counts them, and turns their errors into responses."""

    def __init__(
        self,
        name: str,
        signature: ModelSignature,
        access: AccessRules,
        limits: SizeLimits,
        submit: Submit,
        counts: RequestCounts,
    ) -> None:
        self.codec, self.limits, self.is_draining = KServeCodec(name, signature), limits, False
        self._access, self._counts, self._decode_lock = access, counts, asyncio.Lock()
        self._infer_path = f"/v2/models/{name}/infer"
        self._infer = InferRoute(self.codec, submit, limits, counts, self._decode_lock).handle

    def check_headers(self, request: Request) -> None:
        """Raise if the headers are reason enough to reject a request, before its body is stored."""
        self._access.authorize(request.headers, not request.path.startswith("/v2/health/"))
        self._find_route(request.method, request.path)
        request.check_size(int(request.headers.get("content-length", 0)))

    async def handle(self, request: Request, *, is_counted: bool = True) -> Response:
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
            if is_counted and request.path.endswith("/infer"):
                self._counts.add_status(status, time.perf_counter() - started_at)

    def error_response(self, error: Exception) -> Response:
        """Return the JSON response for an error, with the status that its class implies."""
        if isinstance(error, HTTPError):
            return json_response({"error": str(error)}, error.status, error.headers)
        body = {"error": str(error).replace("\n  ", "; ")}
        if isinstance(error, UnavailableError):
            return json_response(body, 503, {"Retry-After": "1"})
        return json_response(body, 400 if isinstance(error, SpecError | IndexRangeError) else 500)

    @abstractmethod
    async def fail_pending(self) -> None:
        """Answer every request that is still queued or running with a 503."""

    @abstractmethod
    def _find_route(self, method: str, path: str) -> tuple[Route, str | None]:
        """Return a path's handler, and the model version in the path. Raises 404 or 405."""


def json_response(
    document: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(dump_json(document), JSON_HEADERS | (headers or {}), status)
