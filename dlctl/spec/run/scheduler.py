"""This module has the settings of the learning-rate scheduler and of early stopping."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from dlctl.errors import did_you_mean
from dlctl.spec.base import Count, InvalidValue, Settings, one_of
from dlctl.spec.run.factory import SchedulerFactory
from dlctl.spec.run.recovery import BestSettings


def _warmup(value: Any) -> int | float:
    is_share = type(value) is float and 0 <= value < 1
    if is_share or (type(value) is int and value >= 0):
        return value
    hint = "write a share of the run below 1, like 0.03, or a whole number of steps"
    raise InvalidValue(f"{value} is not a warm-up", hint)


class BuiltinScheduler(Settings):
    """This is a linear warm-up from 0, and then a decay to 0 or a constant rate."""

    kind: Annotated[
        Literal["cosine", "linear", "constant"], one_of("cosine", "linear", "constant")
    ] = Field(examples=["cosine (or linear, constant)"])
    warmup: Annotated[int | float, PlainValidator(_warmup, int | float)] = 0
    """A float is a share of the run, and an int is steps."""


def _scheduler(value: Any) -> SchedulerFactory | BuiltinScheduler:
    if isinstance(value, str) and value.strip().lower() in ("cosine", "linear", "constant"):
        value = {"kind": value}
    named = list(value) if isinstance(value, dict) else []
    builtin_fields = BuiltinScheduler.model_fields
    if not isinstance(value, BuiltinScheduler) and not any(
        did_you_mean(n, builtin_fields) for n in named
    ):
        return SchedulerFactory.model_validate(value)
    for name in named:
        if name in SchedulerFactory.model_fields:
            hint = "give either kind and warmup, or a factory with its args and interval"
            raise InvalidValue("does not go with kind or warmup", hint, at=[name])
        if name not in builtin_fields:
            raise InvalidValue(
                "is not a setting of a scheduler", did_you_mean(name, builtin_fields), at=[name]
            )
    return BuiltinScheduler.model_validate(value)


def _as_written(scheduler: SchedulerFactory | BuiltinScheduler) -> dict[str, Any]:
    # A resume compares this with the checkpoint's, and older checkpoints have no `metric` key.
    return {key: value for key, value in scheduler.model_dump().items() if value is not None}


Scheduler = Annotated[
    SchedulerFactory | BuiltinScheduler,
    PlainValidator(_scheduler, SchedulerFactory | BuiltinScheduler),
    PlainSerializer(_as_written),
]


class EarlyStopping(BestSettings):
    """This ends a run once a metric has not improved for `patience` evaluations."""

    metric: str = "eval_loss"
    patience: Count = 3

    @model_validator(mode="before")
    @classmethod
    def _minimize_loss_by_default(cls, value: Any) -> Any:
        if isinstance(value, dict) and str(value.get("metric", "loss")).endswith("loss"):
            return {"mode": "min"} | value
        return value
