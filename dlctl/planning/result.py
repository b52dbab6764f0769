"""What `dlctl plan` returns."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class PlanOption:
    """One way to run. The attributes are the keys of an option in `dlctl plan --json`."""

    hosts: list[str]
    """The value of `--hosts`, once it is joined by commas."""
    overrides: list[str]
    """The values of `--set`."""
    fits: bool
    required_bytes: int | None
    """What the fullest worker needs of its device."""
    exact: bool
    """Whether the maths is that of all-reduce on the run file's global batch."""
    changes: list[str]
    """The ways in which the maths differs from the run file's, in words."""
    workers: int
    batch_size: int
    accumulate: int
    strategy: str
    sharding: str
    recomputes: bool
    step_seconds: float | None = None
    """It is None, like the two figures below, for an option that does not fit."""
    examples_per_second: float | None = None
    total_seconds: float | None = None
    """The time for all steps, without starting and evaluating. It is None for an endless stream."""

    @property
    def flags(self) -> str:
        """The flags that make `dlctl train` run this option, quoted for a shell."""
        words = ["--hosts", ",".join(self.hosts)]
        return shlex.join(words + [word for each in self.overrides for word in ("--set", each)])


@dataclass
class PlanResult:
    """The ways to run, fastest first. The attributes are the keys of `dlctl plan --json`."""

    options: list[PlanOption]
    command: str | None
    """The command that runs the first option, or None if no option fits."""
    links: list[dict[str, Any]] = field(default_factory=list)
    """Each measured link, as `from`, `to` and `bytes_per_second`."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The hosts that could not be used, with the reasons."""
    warnings: list[str] = field(default_factory=list)
    error: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
