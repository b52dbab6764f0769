"""The failures of a request that the server treats differently from any other exception."""

from __future__ import annotations

from dlctl.errors import DlctlError, InferenceError, error_from_record
from dlctl.protocol.frames import JsonObject


class IndexRangeError(InferenceError):
    """A request has an index that is outside one of the model's embedding tables."""


class CudaContextError(InferenceError):
    """A CUDA kernel failed. Every later CUDA call in the same process fails too."""


class ReplicaLostError(InferenceError):
    """A request is taken for the reason that replicas died or hung."""


_BY_NAME = {kind.__name__: kind for kind in (IndexRangeError, CudaContextError)}


def error_reply(error: DlctlError) -> JsonObject:
    """Make the message that takes an error from a replica to the server."""
    return {"error": error.to_record(), "type": type(error).__name__}


def error_in(reply: JsonObject) -> DlctlError:
    """Rebuild the error of an `error_reply`."""
    error = error_from_record(reply["error"])
    if kind := _BY_NAME.get(reply.get("type", "")):
        return kind(error.message, *error.hints, traceback=error.traceback)
    return error


def reports_broken_context(reply: JsonObject) -> bool:
    return reply.get("type") == CudaContextError.__name__
