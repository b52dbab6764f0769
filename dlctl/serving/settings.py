"""How requests are queued and dealt out, for `dlctl serve` and ParallelInference alike."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from dlctl.errors import KeyPath
from dlctl.spec.base import Count, Settings, one_of
from dlctl.spec.parse.document import Document
from dlctl.spec.parse.validation import validate
from dlctl.spec.run.recovery import Seconds


class InferenceSettings(Settings):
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

    @classmethod
    def from_arguments(cls, source: str, **given: Any) -> InferenceSettings:
        """`source` names the caller in errors; the command line's flags name themselves."""
        flags: dict[KeyPath, str] = {
            (key,): f"--{key.replace('_', '-')}" for key in given if source == "dlctl serve"
        }
        return validate(cls, Document(source, given, flags=flags))
