"""How far training has come. All workers agree on it whenever they pause."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlctl.model.step_stats import StepStats

Span = Sequence[int]
"""The positions in an epoch's order from one number up to another."""


@dataclass
class Progress:
    step: int = 0
    examples: int = 0
    weight: float = 0
    weighted_loss: float = 0
    """Summed over the whole run, as are the three above."""
    updated: bool = False
    epoch: int = 0
    position: int = 0
    """Where in the epoch's order the next step begins, if workers keep in step."""
    used: list[Span] = field(default_factory=list)
    """What has been trained on in this epoch, if they do not."""
    before_epoch: Sequence[float] = (0, 0, 0)
    """The step, weight and weighted loss when this epoch began."""
    dealt_by: Sequence[Any] | None = None
    """The Layout that this epoch began with."""
    pauses: int = 0
    evaluated_at: int = -1
    summed_up_at: int = -1
    stopping: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    best_score: Sequence[Any] | None = None
    """Early stopping's metric, and its best value so far."""
    evaluations_since_best: int = 0

    def advance(self, total: StepStats, steps: int = 1) -> None:
        self.step += steps
        self.examples += round(total.examples)
        self.weight += total.weight
        self.weighted_loss += total.weighted_loss

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.used, self.dealt_by = epoch, 0, [], None
        self.before_epoch = (self.step, self.weight, self.weighted_loss)

    @property
    def epoch_loss(self) -> float | None:
        _, weight, weighted_loss = self.before_epoch
        gained = self.weight - weight
        return (self.weighted_loss - weighted_loss) / gained if gained else None


def add_spans(spans: list[Span], more: Iterable[Span]) -> None:
    """Keeps them in order, and joins those that touch."""
    for start, end in more:
        first = bisect.bisect_left(spans, start, key=lambda span: span[1])
        last = bisect.bisect_right(spans, end, key=lambda span: span[0])
        if first < last:
            start, end = min(start, spans[first][0]), max(end, spans[last - 1][1])
        spans[first:last] = [(start, end)]


def outside(spans: Sequence[Span], start: int, end: int) -> Sequence[int]:
    """The positions from start up to end that no span holds."""
    first = bisect.bisect_right(spans, start, key=lambda span: span[1])
    near = spans[first : bisect.bisect_left(spans, end, key=lambda span: span[0])]
    if not near:
        return range(start, end)
    return [at for at in range(start, end) if not any(a <= at < b for a, b in near)]
