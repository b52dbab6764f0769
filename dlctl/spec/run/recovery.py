"""These settings say when a run saves checkpoints, and how it restarts after a fault."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from dlctl.spec.base import Count, Index, InvalidValue, Settings, one_of
from dlctl.spec.units import parse_duration


def _format_seconds(value: Any) -> Any:
    return f"{value:f}".rstrip("0").rstrip(".") + "s" if isinstance(value, float) else value


def _auto_or_duration(value: Any) -> str | float:
    return "auto" if str(value).strip().lower() == "auto" else parse_duration(value)


def _auto_or_a_second_or_more(value: Any) -> str | float:
    if isinstance(seconds := _auto_or_duration(value), float) and seconds < 1:
        raise InvalidValue("must be at least 1 s", "write auto, or a duration like 10m")
    return seconds


def _every(value: Any) -> str | float | int:
    text = str(value).strip().lower().removesuffix("steps").strip()
    if text.isascii() and text.isdigit() and int(text):
        return int(text)
    if text == "auto" or text[-1:].isalpha():
        return _auto_or_duration(text)
    raise InvalidValue(
        f"{value} is not how often", "write auto, a duration like 10m, or a count of steps"
    )


Seconds = Annotated[
    float, PlainValidator(parse_duration, float | str), PlainSerializer(_format_seconds)
]


class BestSettings(Settings):
    """This is `checkpoint.best`: the metric by which the best weights are chosen."""

    metric: str = Field(examples=["eval_loss"])
    mode: Annotated[Literal["min", "max"], one_of("min", "max")] = Field(examples=["min (or max)"])

    def is_better(self, value: float, other: float | None) -> bool:
        return other is None or (value < other if self.mode == "min" else value > other)


class CheckpointSettings(Settings):
    """This is the `checkpoint` section: how often to save, and what to keep and fetch."""

    every: Annotated[
        Literal["auto"] | float | int,
        PlainValidator(_every, int | str),
        PlainSerializer(_format_seconds),
    ] = "auto"
    """A float is seconds, and an int is steps."""
    keep: Count = 3
    best: BestSettings | None = None
    fetch: Annotated[Literal["latest", "final"], one_of("latest", "final")] = "latest"
    save_frozen: bool = False
    """Whether to save even the frozen weights that building the model again would give."""


class RecoverySettings(Settings):
    """This is the `recovery` section: the restart budget, and the timeouts that detect faults."""

    max_restarts: Index = 3
    min_workers: Count | None = None
    host_timeout: Annotated[Seconds, Field(ge=1)] = 5.0
    hang_timeout: Annotated[
        Literal["auto"] | float,
        PlainValidator(_auto_or_duration, float | str),
        PlainSerializer(_format_seconds),
    ] = "auto"
    launcher_timeout: Annotated[
        Literal["auto"] | float,
        PlainValidator(_auto_or_a_second_or_more, float | str),
        PlainSerializer(_format_seconds),
    ] = "auto"
    return_timeout: Seconds = 300.0
    failover: bool = True
    """Whether the hosts supervise the run while the launcher is away."""

    @property
    def launcher_seconds(self) -> float:
        """This is how long the hosts of an attached run wait when no one supervises them."""
        return 600.0 if self.launcher_timeout == "auto" else self.launcher_timeout
