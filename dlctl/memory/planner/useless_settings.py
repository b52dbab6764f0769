"""This module finds cache settings that save nothing, by tracing the step without them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dlctl.memory.planner.search import TracedPlan
from dlctl.memory.trace.step_trace import Trace
from dlctl.spec.run.activations import CacheSettings

_ADVICE = "cache.default: auto finds the layers and segments that do"


def useless_settings(
    given: TracedPlan, trace: Callable[[CacheSettings], Trace], device: str, most_traces: int
) -> Iterator[str]:
    """Yield a warning for each such setting. More than `most_traces` patterns are tested as one."""
    cache = given.cache
    acting = ("none", "host") if device == "cuda" else ("none",)
    patterns = [pattern for pattern, mode in cache.layers.items() if mode in acting]
    groups = {f"cache.layers.{pattern}": [pattern] for pattern in patterns}
    without: dict[str, dict[str, Any]] = {
        key: {"layers": cache.layers | dict.fromkeys(group, "device")}
        for key, group in (
            groups if len(groups) <= most_traces else {"cache.layers": patterns}
        ).items()
    }
    if cache.default in acting:
        without["cache.default"] = {"default": "device"}
    kept = given.trace.kept_by_layer().total()
    for key, change in without.items():
        other = trace(cache.model_copy(update=change))
        if kept >= 0.999 * other.kept_by_layer().total():
            yield f"{key} saves nothing: the step keeps no more without it; {_ADVICE}"
        elif len(without) == 1 and given.trace.peak_bytes > 0.99 * other.peak_bytes:
            phase = given.trace.operators[given.trace.peak_at].phase
            yield f"{key} saves nothing at the peak, which is in the {phase} phase"
