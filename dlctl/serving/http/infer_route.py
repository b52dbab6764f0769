"""Takes one inference request from its body to the model, and on to its reply."""

from __future__ import annotations

import asyncio
import time

from dlctl.errors import InferenceError, UnavailableError
from dlctl.serving.errors import CudaContextError, ReplicaLostError
from dlctl.serving.http.errors import HTTPError, check_version
from dlctl.serving.http.incremental import Steps, run_cooperatively, run_to_completion
from dlctl.serving.http.json_body import SMALL_JSON_BYTES
from dlctl.serving.http.kserve_v2 import JSON_LENGTH, InferRequest, KServeCodec
from dlctl.serving.http.messages import JSON_HEADERS, Request, Response
from dlctl.serving.http.metrics import Metrics
from dlctl.serving.http.size_limits import UNCOUNTED_BYTES, SizeLimits
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.tensors import ModelOutput
from dlctl.spec.units import format_size

_JSON_LENGTH = JSON_LENGTH.lower()


class InferRoute:
    """The infer route. Large bodies are decoded in steps that share `turn`."""

    def __init__(
        self,
        protocol: KServeCodec,
        engine: ReplicaManager,
        limits: SizeLimits,
        metrics: Metrics,
        turn: asyncio.Lock,
    ) -> None:
        self._protocol, self._batcher, self._limits = protocol, engine.batcher, limits
        self._metrics, self._turn = metrics, turn

    async def answer(self, request: Request, version: str | None) -> Response:
        began = time.perf_counter()
        if len(request.received) <= SMALL_JSON_BYTES and "content-encoding" not in request.headers:
            asked = run_to_completion(self._decode(request))
        else:
            asked = await run_cooperatively(self._decode(request), self._turn)
        decoded = time.perf_counter()
        answer = await self._ask_model(asked)
        check_version(version, answer.version)
        answered = time.perf_counter()
        body, json_length = await self._protocol.write(asked, answer)
        ended = time.perf_counter()
        self._metrics.seconds.observe(ended - began)
        self._metrics.statistics.add_success(
            asked.rows, ended - began, decoded - began, ended - answered
        )
        if json_length is None:
            return Response(body, JSON_HEADERS)
        binary = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_length)}
        return Response(body, binary)

    def _decode(self, request: Request) -> Steps[InferRequest]:
        body, limits = (yield from request.take_body()), self._limits
        asked = yield from self._protocol.read(
            body, request.headers.get(_JSON_LENGTH), request.make_room
        )
        if (size := self._protocol.reply_bytes(asked)) > limits.reply_bytes:
            problem = f"the reply would have about {format_size(size)}"
            limit = f"{format_size(limits.reply_bytes)} (four times --max-request-size)"
            raise HTTPError(
                f"{problem}, and may have {limit}; send fewer rows, or ask for binary", 413
            )
        if size > UNCOUNTED_BYTES:
            limits.replies.hold(request, int(size))
        return asked

    async def _ask_model(self, asked: InferRequest) -> ModelOutput:
        stretch = self._protocol.stretch(asked.inputs)
        try:
            return await self._batcher.submit(asked.inputs, stretch=stretch)
        except InferenceError as error:
            if not await self._is_due_to_length(asked, error, is_longer=stretch > 1):
                raise
            lengths = self._protocol.describe_lengths(asked.inputs)
            raise HTTPError(f"the model refuses this length: {lengths}; {error.message}") from None

    async def _is_due_to_length(
        self, asked: InferRequest, error: InferenceError, is_longer: bool
    ) -> bool:
        """Find out by trying the example's values at the request's lengths."""
        if isinstance(error, CudaContextError | ReplicaLostError):
            return is_longer  # a trial would cost another replica
        if not (trial := self._protocol.example_with_lengths_of(asked.inputs)):
            return False
        try:
            await self._batcher.submit(trial, stretch=self._protocol.stretch(trial))
        except InferenceError:
            return True
        except UnavailableError:
            return is_longer
        return False
