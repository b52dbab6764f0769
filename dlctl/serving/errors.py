"""The inference errors that the server handles specially, and their form in a replica's reply."""

from __future__ import annotations

from dlctl.errors import DlctlError, InferenceError, error_from_record
from dlctl.protocol.serving import ErrorCause, ErrorReply


class IndexRangeError(InferenceError):
    """A request has an index that is outside one of the model's embedding tables."""


class CudaContextError(InferenceError):
    """A CUDA kernel failed. Every later CUDA call in the same process fails too."""


class ReplicaLostError(InferenceError):
    """A request is assumed to be the reason that its replicas died or hung."""


# An error record names only the classes in dlctl.errors, so a reply names these by their cause.
_CLASSES: dict[ErrorCause, type[InferenceError]] = {
    "index_out_of_range": IndexRangeError,
    "broken_cuda_context": CudaContextError,
    "replica_lost": ReplicaLostError,
}
_CAUSES: dict[type[DlctlError], ErrorCause] = {cls: cause for cause, cls in _CLASSES.items()}


def error_reply(error: DlctlError) -> ErrorReply:
    """Make the reply that carries an error to another process of the server."""
    return {"type": "error", "error": error.to_record(), "cause": _CAUSES.get(type(error), "other")}


def error_from_reply(reply: ErrorReply) -> DlctlError:
    """Rebuild the error that another process has sent."""
    error = error_from_record(reply["error"])
    if error_class := _CLASSES.get(reply["cause"]):
        return error_class(error.message, *error.hints, traceback=error.traceback)
    return error
