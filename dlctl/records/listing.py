"""This module lists many runs quickly, from the summary that each run's last event carries."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from dlctl.errors import SpecError, did_you_mean
from dlctl.records.folder import RunFolder
from dlctl.records.result import RunResult

Mode = Literal["min", "max"]

_TAIL_BYTES = 1 << 15
_MAIN_METRICS = ("eval_accuracy", "eval_loss", "loss")
_HIGHER_IS_BETTER = re.compile(
    r"acc|f1|auc|precision|recall|bleu|rouge|reward|score|iou|psnr|dice|top\d|r2\b", re.I
)
_HELD_OUT = re.compile(r"val|test|dev", re.I)


class ListedRun(NamedTuple):
    """This is one row of `dlctl runs`."""

    result: RunResult
    last_event_at: float


def read_summary(folder: RunFolder) -> ListedRun | None:
    """Return an ended run's summary. A run that goes on has none, nor has one of release 0.1.0."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, IndexError):
        with folder.events.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            end = json.loads(file.read().rsplit(b"\n", 2)[-2])
        return ListedRun(replace(RunResult(**end["result"]), run_dir=folder.path), end["time"])
    return None


def main_metric(names: Iterable[str]) -> str | None:
    """Return the metric that best sums a run up, of those that it has."""
    names = list(names)
    scores = [name for name in names if "loss" in name.lower() or usual_mode(name) == "max"]
    scores.sort(key=lambda name: not _HELD_OUT.search(name))
    usual = [name for name in _MAIN_METRICS if name in names]
    return next(iter(usual or scores or (names if len(names) == 1 else [])), None)


def parse_mode(mode: str | None) -> Mode | None:
    if mode not in (None, "min", "max"):
        raise SpecError(f"--mode {mode}: not min or max", "say which end of the metric is best")
    return None if mode is None else "min" if mode == "min" else "max"


def usual_mode(metric: str) -> Mode:
    is_score = _HIGHER_IS_BETTER.search(metric) and not re.search("loss|err", metric, re.I)
    return "max" if is_score else "min"


def check_reported(flag: str, metric: str, results: Sequence[RunResult]) -> None:
    """Raise unless some run has the metric."""
    reported = dict.fromkeys(name for result in results for name in result.all_metrics)
    if metric not in reported:
        had = f"they have {', '.join(list(reported)[:30]) or 'no metrics'}"
        problem = f"{flag} {metric}: no run has reported that metric"
        raise SpecError(problem, did_you_mean(metric, reported), had)


def sort_key(metrics: Mapping[str, float | None], metric: str, mode: Mode) -> float:
    """Return a number that is lowest for the best run, and infinite for one without the metric."""
    value = metrics.get(metric)
    if value is None or not math.isfinite(value):
        return math.inf
    return value if mode == "min" else -value
