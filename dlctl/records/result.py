"""This module has the result of a run, which `dlctl.train` returns and `--json` prints."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dlctl.errors import DlctlError, StoppedError

Status = Literal["planned", "running", "waiting", "succeeded", "failed", "stopped"]


@dataclass(frozen=True)
class RunResult:
    """This is a run's status, how far it got, and its metrics or its error."""

    status: Status
    run_dir: Path | None = None
    steps: int = 0
    examples: int = 0
    restarts: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    error: dict[str, str | None] | None = None
    warnings: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    """The run's bottleneck, followed by the settings to try."""
    config: dict[str, Any] | None = None
    """The resolved run file, for a dry run."""
    memory: dict[str, Any] | None = None
    """The memory report, for a dry run."""
    best: dict[str, Any] | None = None
    """The `metric`, `value`, `step` and `metrics` of the best weights, if they are kept."""
    tags: list[str] = field(default_factory=list)

    @property
    def all_metrics(self) -> dict[str, float]:
        """These are `metrics`, and those of the best weights as `best.NAME`."""
        of_best = self.best["metrics"] if self.best else {}
        return self.metrics | {f"best.{name}": value for name, value in of_best.items()}

    @classmethod
    def never_started(cls, error: DlctlError) -> RunResult:
        """Return the result of a command that ended before its run started."""
        status: Status = "stopped" if isinstance(error, StoppedError) else "failed"
        return cls(status, error=error_summary(error))

    def to_json(self) -> dict[str, Any]:
        document = {
            "status": self.status,
            "run_dir": self.run_dir and str(self.run_dir),
            "steps": self.steps,
            "examples": self.examples,
            "restarts": self.restarts,
            "metrics": self.metrics,
            "best": self.best,
            "error": self.error,
            "warnings": self.warnings,
            "advice": self.advice,
            "tags": self.tags,
        }
        planned = {"config": self.config, "memory": self.memory} if self.config else {}
        return strict_json(document | planned)


def error_summary(error: DlctlError) -> dict[str, str | None]:
    """Return an error in the form of `RunResult.error`."""
    return {
        "message": str(error),
        "task": error.task,
        "host": error.host,
        "traceback": error.traceback,
    }


def strict_json(value: Any) -> Any:
    """Return a copy with None in place of NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
