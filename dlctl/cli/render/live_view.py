"""Draws the live view of a run: its phase, progress, loss, speed and tasks."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from statistics import fmean

from rich.console import ConsoleDimensions, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dlctl.cli.render.console import format_metrics, plain
from dlctl.cli.render.format import format_rate, format_step, format_time_left
from dlctl.records.state import RunState
from dlctl.spec.units import format_duration, format_size

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
_SAMPLES_PER_BAR = 16
_ACTIVITY_STYLES = dict.fromkeys(["training", "running", "finished"], "green")
_ACTIVITY_STYLES |= {"failed": "red", "ended": "red"}
_NON_TASK_LINES = 8


def live_view(state: RunState, size: ConsoleDimensions, ascii_only: bool = False) -> RenderableType:
    parts: list[RenderableType] = [Text(), _heading(state)]
    if state.tasks:
        parts += _script_figures(state) if state.script else [_progress(state)]
        parts += [_loss(state, size.width, ascii_only)] if state.losses or not state.script else []
        parts += [Text(), task_table(state, max(1, size.height - _NON_TASK_LINES))]
    return Group(*parts)


def sparkline(values: Sequence[float], width: int, bars: str = _BARS) -> str:
    """Draw the whole series in at most `width` characters, each the mean of one bucket."""
    count = min(len(values), width)
    buckets = [(n * len(values) // count, (n + 1) * len(values) // count) for n in range(count)]
    means = [fmean(values[a : b : math.ceil((b - a) / _SAMPLES_PER_BAR)]) for a, b in buckets]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(bars[round((m - low) / (high - low or 1) * (len(bars) - 1))] for m in means)


def _heading(state: RunState) -> Text:
    phase = state.phase
    if phase == "training" and state.tasks:
        phase = next(iter(state.tasks.values())).activity
    elapsed = format_duration(time.time() - state.launched_at) if state.launched_at else ""
    return Text.assemble(
        plain(state.name, "bold"), "  ", plain(phase, "cyan"), "  ", (elapsed, "dim"), no_wrap=True
    )


def _progress(state: RunState) -> Table:
    epoch = f"epoch {state.epoch + 1}" + (f"/{state.total_epochs}" if state.total_epochs else "")
    row = Table.grid(padding=(0, 2), expand=True)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    label = "  ".join(filter(None, [format_step(state), epoch, format_time_left(state)]))
    row.add_row(ProgressBar(state.total_steps, state.step), Text(label))
    return row


def _script_figures(state: RunState) -> list[Text]:
    lines = [f"{format_step(state)}  {format_rate(state)}" if state.step else ""]
    lines.append(format_metrics(state.metrics))
    return [Text.assemble(plain(line), no_wrap=True, overflow="ellipsis") for line in lines if line]


def _loss(state: RunState, width: int, ascii_only: bool) -> Text:
    if not state.losses:
        return Text()
    latest, rate = (
        f"loss {state.losses[-1]:<7.4g} ",
        "" if state.script else f"  {format_rate(state)}",
    )
    line_width = max(1, min(60, width - len(latest) - len(rate)))
    line = sparkline(state.losses, line_width, _ASCII_BARS if ascii_only else _BARS)
    return Text.assemble(latest, (line, "cyan"), rate, no_wrap=True)


def task_table(state: RunState, max_rows: int) -> Table:
    """Tabulate the tasks. If there are too many, show the failed and the slowest ones."""
    table = Table(box=None, pad_edge=False, header_style="dim", caption_justify="left")
    for name in ("task", "host", "device", "state"):
        table.add_column(name, no_wrap=True, max_width=20)
    for name in () if state.script else ("step", "examples", "peak memory"):
        table.add_column(name, no_wrap=True, justify="right")
    tasks = list(state.tasks.items())
    if len(tasks) > max_rows:
        tasks.sort(key=lambda each: (each[1].activity != "failed", each[1].step))
        table.caption = f"and {len(tasks) - max_rows} more"
    for name, task in tasks[:max_rows]:
        peak = format_size(task.peak_bytes) if task.peak_bytes else ""
        table.add_row(
            plain(name),
            plain(task.host),
            plain(task.device),
            plain(task.activity, _ACTIVITY_STYLES.get(task.activity, "yellow")),
            *(() if state.script else (f"{task.step:,}", f"{task.examples:,}", peak)),
        )
    return table
