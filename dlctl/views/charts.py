"""This module computes the geometry of the line charts and timelines on a run's page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from dlctl.views.history import Interval, Point, Span

_MAX_POINTS = 400
_COLUMNS = 200

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Axis:
    """This maps the values from `low` to `high` onto positions from 0 to 100."""

    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float]) -> Axis:
        """Return an axis that covers these values, with a margin if they are all equal."""
        low, high = min(values), max(values)
        margin = 0 if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1
        return cls(low - margin, high + margin)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 3)

    def ticks(self, label: Callable[[float], str], min_step: float = 0, unit: float = 1) -> Ticks:
        """Return the position and label of round multiples of `unit`, at least `min_step` apart."""
        rough = max((self.high - self.low) / 5, min_step) / unit
        power = 10 ** math.floor(math.log10(rough))
        step = unit * next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(number * step), label(number * step)) for number in numbers]


class LineChart(NamedTuple):
    """This holds a chart's axes, and its lines as positions on those axes."""

    x: Axis
    y: Axis
    lines: dict[str, list[Point]]


def line_chart(series: Mapping[str, Sequence[Point]], *, from_zero: bool = False) -> LineChart:
    downsampled = {name: _downsample(points) for name, points in series.items()}
    xs, ys = zip(*(point for points in downsampled.values() for point in points), strict=True)
    x, y = Axis.over([0, *xs]), Axis.over([0, *ys] if from_zero else ys)
    lines = {name: [(x.at(a), y.at(b)) for a, b in points] for name, points in downsampled.items()}
    return LineChart(x, y, lines)


class Box(NamedTuple):
    """This is a rectangle in one task's row of a timeline. A row is 100 wide and 100 high."""

    kind: str
    x: float
    width: float
    y: float = 0
    height: float = 100


def span_boxes(spans: Sequence[Span], axis: Axis) -> Iterator[Box]:
    """Yield one box for each span that overlaps the axis."""
    for kind, start, length in spans:
        left, right = axis.at(max(start, axis.low)), axis.at(min(start + length, axis.high))
        if left < right:
            yield Box(kind, left, round(right - left, 3))


def share_boxes(intervals: Sequence[Interval], kinds: Sequence[str], axis: Axis) -> Iterator[Box]:
    """Divide the axis into columns, and stack each by the share of time that each kind took."""
    columns: list[Counter[str]] = [Counter() for _ in range(_COLUMNS)]
    for start, end, seconds in intervals:
        left, right = (axis.at(each) * _COLUMNS / 100 for each in (start, end))
        for column in range(max(0, int(left)), min(_COLUMNS, math.ceil(right))):
            part = (min(right, column + 1) - max(left, column)) / (right - left or 1)
            columns[column].update({kind: max(0, each) * part for kind, each in seconds.items()})
    width, column_seconds = 100 / _COLUMNS, (axis.high - axis.low) / _COLUMNS
    for column, spent in enumerate(columns):
        top, total = 100.0, max(spent.total(), column_seconds)
        for kind in kinds:
            if (height := round(100 * spent[kind] / total, 1)) > 0:
                top = round(top - height, 1)
                yield Box(kind, column * width, width, top, height)


def _downsample(points: Sequence[Point]) -> list[Point]:
    """Average neighbouring points, so that at most _MAX_POINTS remain."""
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]
