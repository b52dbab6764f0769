"""This module renders the memory report as one HTML page."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from dlctl.memory.messages import MEMORY_TYPES, TimelinePoint
from dlctl.memory.report import MemoryReport
from dlctl.views.memory_summary import facts, label, layer_rows, task_groups, verdict
from dlctl.views.pages import render

_MAX_LAYERS = 80
_LEFT, _TOP, _WIDTH, _HEIGHT = 72, 24, 868, 300
_COLOURS = (
    *("#3b5b92", "#6f9bd8", "#a9c4ea", "#d9822b", "#c2453d"),
    *("#8cc49a", "#3f9463", "#c9c3d6", "#8a7fa8"),
)


def memory_page(report: MemoryReport, title: str) -> str:
    """Return the page's HTML."""
    rows = layer_rows(report, _MAX_LAYERS)
    return render(
        "memory.html",
        label=label,
        title=title,
        report=report,
        verdict=verdict(report),
        facts=list(facts(report)),
        colours=dict(zip(MEMORY_TYPES, _COLOURS, strict=True)),
        chart=_chart(report.timeline, report.peak_bytes),
        rows=rows,
        widest=max([row.peak_bytes for row in rows[1:] or rows] + [1]),
        tasks=task_groups(report),
    )


def _chart(timeline: Sequence[TimelinePoint], peak: int) -> dict[str, Any]:
    """Compute the SVG coordinates of the stacked chart of memory over one step."""
    step = _WIDTH / len(timeline)
    ticks = _ticks(peak)
    totals = [sum(point.by_type.values()) for point in timeline]

    def x(position: float) -> float:
        return round(_LEFT + position * step, 1)

    def y(size: float) -> float:
        return round(_TOP + _HEIGHT * (1 - size / ticks[-1]), 1)

    def outline(sizes: list[int]) -> list[str]:
        return [f"{x(at + side)},{y(size)}" for at, size in enumerate(sizes) for side in (0, 1)]

    areas, lower = {}, [0] * len(timeline)
    for name in MEMORY_TYPES:
        upper = [below + point.by_type[name] for below, point in zip(lower, timeline, strict=True)]
        if upper != lower:
            areas[name] = " ".join(outline(upper) + outline(lower)[::-1])
        lower = upper
    return {
        "left": _LEFT,
        "right": _LEFT + _WIDTH,
        "top": _TOP,
        "height": _HEIGHT,
        "step": round(step, 2),
        "areas": areas,
        "ticks": [(y(size), size) for size in ticks],
        "phases": [(x(start), x(stop), name) for name, start, stop in _phases(timeline)],
        "peak": (x(totals.index(max(totals)) + 0.5), y(peak)),
        "points": [(x(at), point, totals[at]) for at, point in enumerate(timeline)],
    }


def _ticks(peak: int) -> list[int]:
    """Return round sizes from zero to just above the peak."""
    gap = 2 ** max(0, math.ceil(math.log2(max(peak, 1) / 7)))
    return list(range(0, peak + gap + 1, gap))


def _phases(timeline: Sequence[TimelinePoint]) -> Iterator[tuple[str, int, int]]:
    start = 0
    names = ("backward" if each.phase == "recompute" else each.phase for each in timeline)
    for name, run in groupby(names):
        stop = start + len(list(run))
        yield name, start, stop
        start = stop
