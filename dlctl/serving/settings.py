"""The settings that `dlctl serve` and ParallelInference share."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from dlctl.errors import KeyPath
from dlctl.spec.base import Count, Settings, one_of
from dlctl.spec.parse.document import Document
from dlctl.spec.parse.validation import validate
from dlctl.spec.run.recovery import Seconds


class InferenceSettings(Settings):
    """The number and devices of the replicas, and how requests are queued and batched."""

    workers: Count | None = None
    inference_mode: Annotated[
        Literal["batched", "sequential", "inplace"], one_of("batched", "sequential", "inplace")
    ] = "batched"
    load_balance: Annotated[Literal["fifo", "round-robin"], one_of("fifo", "round-robin")] = "fifo"
    batch_limit: Count = 32
    queue_limit: Count = 64
    queue_timeout: Seconds | None = None
    timeout: Seconds = 60.0
    device: Annotated[Literal["auto", "cpu", "cuda"], one_of("auto", "cpu", "cuda")] = "auto"
    threads: Count | None = None
    engine: Annotated[
        Literal["auto", "transformers", "vllm"], one_of("auto", "transformers", "vllm")
    ] = "auto"

    @classmethod
    def from_arguments(cls, source: str, **arguments: Any) -> InferenceSettings:
        """Validate the arguments. An error names `source`, or the flag if that is `dlctl serve`."""
        flags: dict[KeyPath, str] = {
            (key,): f"--{key.replace('_', '-')}" for key in arguments if source == "dlctl serve"
        }
        return validate(cls, Document(source, arguments, flags=flags))
