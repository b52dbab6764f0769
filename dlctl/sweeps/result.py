"""The result of a sweep, and the choice of its best run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlctl.records import listing
from dlctl.records.listing import Mode
from dlctl.records.result import RunResult


@dataclass(frozen=True)
class SweepResult:
    """A sweep's runs, in the order of the combinations, and the best of those that succeeded."""

    runs: list[RunResult]
    overrides: list[list[str]]
    """The `KEY=VALUE` of each run."""
    tag: str
    """The tag that all the runs have."""
    metric: str | None
    mode: Mode

    @classmethod
    def of(
        cls,
        runs: list[RunResult],
        overrides: list[list[str]],
        tag: str,
        metric: str | None,
        mode: Mode | None,
    ) -> SweepResult:
        """Return the result of these runs. Without a `metric`, choose one that they have."""
        metric = metric or _usual_metric(runs)
        return cls(runs, overrides, tag, metric, mode or listing.usual_mode(metric or ""))

    @property
    def ranked(self) -> list[Path]:
        """The folders of the runs that have the metric and met `--require`, the best first."""
        scores = {
            run.run_dir: listing.sort_key(run.all_metrics, self.metric or "", self.mode)
            for run in self.runs
            if run.status == "succeeded" and run.run_dir and not run.error
        }
        return sorted((run for run in scores if scores[run] < math.inf), key=scores.__getitem__)

    @property
    def best(self) -> Path | None:
        """The folder of the best run."""
        return next(iter(self.ranked), None)

    def to_json(self) -> dict[str, Any]:
        pairs = zip(self.runs, self.overrides, strict=True)
        return {
            "runs": [run.to_json() | {"overrides": overrides} for run, overrides in pairs],
            "best": self.best and str(self.best),
            "metric": self.metric,
            "mode": self.mode,
            "tag": self.tag,
        }


def _usual_metric(runs: Sequence[RunResult]) -> str | None:
    names = list(dict.fromkeys(name for run in runs for name in run.metrics))
    return listing.main_metric(names)
