"""The messages between an inference server and its replicas.

A replica first sends a `ReadyReply` or an `ErrorReply`. After that, the server sends batches, and
the replica answers each batch in order with an `OutputReply` or an `ErrorReply`.

On a socket, each message is one JSON frame that lists its tensors. The bytes of the tensors follow
the frame, because they may be larger than a frame can be.

A language model's replica takes no batches. After its first reply, both ends send `StreamFrame`s.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict

from .task_events import ErrorRecord


class TensorSignature(TypedDict):
    """The name, type and shape of one input or output of a model."""

    key: str
    """The tensor's name. A positional input has its position as its name."""
    dtype: str
    """The name of a torch dtype, or "string"."""
    shape: list[int]
    """The length of each axis, or -1 for an axis whose length varies."""
    max_shape: Sequence[int]
    """The shape for a batch of one row, with every input as long as `example` allows."""


class InputSignature(TensorSignature):
    """The signature of an input, with a small sample that the model is known to accept."""

    sample_shape: Sequence[int]
    sample_value: int


class ModelSignature(TypedDict):
    """The inputs and outputs of a model, as a replica found them while it warmed up."""

    inputs: list[InputSignature]
    outputs: list[TensorSignature]
    has_rows: bool
    """Whether every output has one row for each input row."""


OutputStructure = str | list["OutputStructure"] | dict[str, "OutputStructure"] | None
"""The nesting of a model's result, with each tensor replaced by the tensor's name."""

ErrorCause = Literal["index_out_of_range", "broken_cuda_context", "replica_lost", "other"]


class EngineInfo(TypedDict):
    """The engine that generates text for a language model's replica."""

    name: str
    has_chat_template: bool
    least_temperature: float
    defaults: dict[str, float]
    """The values of the fields that a request leaves out, such as `temperature`."""


class _EngineField(TypedDict, total=False):
    engine: EngineInfo


class ReadyReply(_EngineField):
    """The replica has loaded and checked the weights."""

    type: Literal["ready"]
    signature: ModelSignature | None
    """None under ParallelInference, which has no `example` to warm up with."""


class OutputReply(TypedDict):
    """The model has run a batch. The output tensors come with this reply."""

    type: Literal["output"]
    structure: OutputStructure


class ErrorReply(TypedDict):
    """Loading the model or running a batch has failed."""

    type: Literal["error"]
    error: ErrorRecord
    cause: ErrorCause


Reply = ReadyReply | OutputReply | ErrorReply

TensorHeader = tuple[str, str, Sequence[int], int]
"""The name, dtype, shape and size in bytes of a tensor that follows a frame."""


class BatchFrame(TypedDict):
    """The frame that the server sends before the input tensors of a batch."""

    tensors: list[TensorHeader]


class ReplyFrame(TypedDict):
    """The frame that a replica sends before the output tensors, if there are any."""

    reply: Reply
    tensors: list[TensorHeader]


class StreamFrame(TypedDict):
    """The frame before the bytes of an HTTP request to an engine, or of a part of its reply."""

    stream: int
    is_last: bool
    """From the server, this stops any generation. From the replica, the engine has hung up."""
