"""Handles `POST /v2/models/NAME/infer`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from dlctl.errors import InferenceError, UnavailableError
from dlctl.serving.errors import CudaContextError, ReplicaLostError
from dlctl.serving.http.errors import HTTPError, check_version
from dlctl.serving.http.incremental_decoding import Steps, run_cooperatively, run_to_completion
from dlctl.serving.http.json_body import SMALL_JSON_BYTES
from dlctl.serving.http.kserve_v2 import JSON_LENGTH_HEADER, InferRequest, KServeCodec
from dlctl.serving.http.messages import JSON_HEADERS, Request, Response
from dlctl.serving.http.request_counts import RequestCounts
from dlctl.serving.http.size_limits import UNCOUNTED_BYTES, SizeLimits
from dlctl.serving.tensors import ModelOutput, RawTensors
from dlctl.spec.units import format_size

Submit = Callable[[RawTensors, float], Awaitable[ModelOutput]]
"""Queues a request, as `Batcher.submit` does."""
_JSON_LENGTH_KEY = JSON_LENGTH_HEADER.lower()


class InferRoute:
    """Decodes an inference request, runs it through the batcher, and encodes the reply.

    Large bodies are decoded in short steps, which all requests take in turn under `decode_lock`.
    """

    def __init__(
        self,
        codec: KServeCodec,
        submit: Submit,
        limits: SizeLimits,
        counts: RequestCounts,
        decode_lock: asyncio.Lock,
    ) -> None:
        self._codec, self._submit, self._limits = codec, submit, limits
        self._counts, self._decode_lock = counts, decode_lock

    async def handle(self, request: Request, version: str | None) -> Response:
        started_at = time.perf_counter()
        if len(request.raw_body) <= SMALL_JSON_BYTES and "content-encoding" not in request.headers:
            infer_request = run_to_completion(self._decode(request))
        else:
            infer_request = await run_cooperatively(self._decode(request), self._decode_lock)
        decoded_at = time.perf_counter()
        output = await self._run_model(infer_request)
        check_version(version, output.version)
        computed_at = time.perf_counter()
        body, json_length = await self._codec.encode_reply(infer_request, output)
        ended_at = time.perf_counter()
        self._counts.add_success(
            ended_at - started_at,
            infer_request.rows,
            decoded_at - started_at,
            ended_at - computed_at,
        )
        if json_length is None:
            return Response(body, JSON_HEADERS)
        binary = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(json_length)}
        return Response(body, binary)

    def _decode(self, request: Request) -> Steps[InferRequest]:
        body, limits = (yield from request.take_body()), self._limits
        infer_request = yield from self._codec.decode_request(
            body, request.headers.get(_JSON_LENGTH_KEY), request.reserve
        )
        if (size := self._codec.estimate_reply_bytes(infer_request)) > limits.reply_bytes:
            problem = f"the reply would have about {format_size(size)}"
            limit = f"{format_size(limits.reply_bytes)} (four times --max-request-size)"
            raise HTTPError(
                f"{problem}, and may have {limit}; send fewer rows, or ask for binary", 413
            )
        if size > UNCOUNTED_BYTES:
            limits.replies.reserve(request, int(size))
        return infer_request

    async def _run_model(self, infer_request: InferRequest) -> ModelOutput:
        length_ratio = self._codec.length_ratio(infer_request.inputs)
        try:
            return await self._submit(infer_request.inputs, length_ratio)
        except InferenceError as error:
            if not await self._is_due_to_length(infer_request, error, is_longer=length_ratio > 1):
                raise
            lengths = self._codec.describe_lengths(infer_request.inputs)
            raise HTTPError(f"the model refuses this length: {lengths}; {error.message}") from None

    async def _is_due_to_length(
        self, infer_request: InferRequest, error: InferenceError, is_longer: bool
    ) -> bool:
        """Whether the request's length caused the error, as a trial with sample values shows."""
        if isinstance(error, CudaContextError | ReplicaLostError):
            return is_longer  # a trial would cost another replica
        if not (trial := self._codec.example_with_lengths_of(infer_request.inputs)):
            return False
        try:
            await self._submit(trial, self._codec.length_ratio(trial))
        except InferenceError:
            return True
        except UnavailableError:
            return is_longer
        return False
