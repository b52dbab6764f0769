"""This module renders report.html: a run's curves, its tasks' time and memory, and its faults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlctl.spec.units import format_duration, format_number, format_size, pluralize
from dlctl.views.charts import Axis, line_chart, share_boxes, span_boxes
from dlctl.views.history import Point, RunHistory
from dlctl.views.pages import render

_KIND_COLOURS = {
    "compute": "#3f9463",
    "data": "#6f9bd8",
    "communication": "#d9a02b",
    "waiting": "#c2453d",
    "evaluation": "#8a7fa8",
    "checkpoint": "#667085",
}
LINE_COLOURS = ("#3b6fc2", "#d9822b", "#3f9463", "#c2453d", "#8a7fa8", "#2aa3a3")
_MAX_TASKS_SHOWN = 64
_CLOSE_UP_SPANS = 60


def run_page(history: RunHistory) -> str:
    """Return the page's HTML."""
    state, tasks = history.state, list(history.hosts)[:_MAX_TASKS_SHOWN]
    return render(
        "run.html",
        state=state,
        history=history,
        facts=list(_facts(history)),
        advice=state.advice,
        kinds=_KIND_COLOURS,
        colours=LINE_COLOURS,
        curves={
            name: curve_chart(name, {name: each}) for name, each in history.curves.items() if each
        },
        overview=_overview(history, tasks),
        close_up=_close_up(history, tasks),
        seconds={task: _seconds_of(history, task) for task in tasks},
        memory=_memory(history, tasks),
        more_tasks=len(history.hosts) - len(tasks),
    )


def _facts(history: RunHistory) -> Iterator[tuple[str, str]]:
    state = history.state
    work = f"{pluralize(state.step, 'step')}, {pluralize(state.examples, 'example')}"
    yield ("script", state.script) if state.script else ("trained", work)
    if state.tags:
        yield "tags", ", ".join(state.tags)
    yield "took", format_duration(state.last_event_at - state.started_at)
    hosts = pluralize(len(set(history.hosts.values())), "host")
    kind = f"{state.settings['strategy']['kind']}, " if "strategy" in state.settings else ""
    yield "cluster", f"{kind}{pluralize(len(history.hosts), 'task')} on {hosts}"
    for name, value in state.metrics.items():
        yield name, "not finite" if value is None else f"{value:.4g}"


def curve_chart(metric: str, series: Mapping[str, Sequence[Point]]) -> dict[str, Any]:
    """Return the lines and ticks of one metric's chart, by step."""
    x, y, lines = line_chart(series, from_zero=metric in ("examples/s", "steps/s", "learning rate"))
    return {"lines": lines, "x": x.ticks(format_number, min_step=1), "y": y.ticks(format_number)}


def _memory(history: RunHistory, tasks: list[str]) -> dict[str, Any] | None:
    if not (series := {task: history.memory[task] for task in tasks if history.memory[task]}):
        return None
    x, y, lines = line_chart(series, from_zero=True)
    unit = 1 << (30 if y.high > 5 << 30 else 20)
    return {"lines": lines, "x": x.ticks(format_duration), "y": y.ticks(format_size, unit=unit)}


def _overview(history: RunHistory, tasks: list[str]) -> dict[str, Any] | None:
    intervals = [interval for task in tasks for interval in history.intervals[task]]
    if not intervals:
        return None
    axis = Axis.over([edge for each in intervals for edge in (each.start, each.end)])
    return {
        "lanes": {
            t: list(share_boxes(history.intervals[t], list(_KIND_COLOURS), axis)) for t in tasks
        },
        "ticks": axis.ticks(format_duration, min_step=0.1),
        "faults": [axis.at(at) for at, _ in history.faults if axis.low <= at <= axis.high],
    }


def _close_up(history: RunHistory, tasks: list[str]) -> dict[str, Any] | None:
    """Show a few steps: after the slow start, but before a task keeps only some of its spans."""
    spans = history.spans[tasks[0]] if tasks else []
    if not spans:
        return None
    shown = spans[min(len(spans) // 3, 2000) :][:_CLOSE_UP_SPANS]
    axis = Axis.over([shown[0].start, shown[-1].start + shown[-1].length])
    return {
        "lanes": {task: list(span_boxes(history.spans[task], axis)) for task in tasks},
        "ticks": Axis(0, 1000 * (axis.high - axis.low)).ticks(lambda ms: f"{format_number(ms)} ms"),
        "faults": [],
        "start": axis.low,
    }


def _seconds_of(history: RunHistory, task: str) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for interval in history.intervals[task]:
        seconds.update(interval.seconds)
    return seconds
