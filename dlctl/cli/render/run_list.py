"""Prints the table of `dlctl runs`. rich's own tables take a second for a thousand rows."""

from __future__ import annotations

import time

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from dlctl.cli.render.console import (
    STATUS_STYLES,
    format_metrics,
    one_line,
    print_next_commands,
    shell_path,
)
from dlctl.records.listing import ListedRun, main_metric

_STATUS, _STEPS = 1, 2


def print_runs(console: Console, runs: list[ListedRun], sorted_by: str | None) -> None:
    has_tags = any(run.result.tags for run in runs)
    rows = [["run", "status", "steps", "last seen", "result", "tags" * has_tags]]
    rows += ([one_line(cell) for cell in _cells(run, sorted_by)] for run in runs)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    # A name must stay whole, so that it can be pasted. A narrow terminal gives it its own line.
    is_narrow = console.is_terminal and sum(n + 2 for n in widths if n) > console.width + 2
    segments = []
    for row in rows:
        for column, cell in enumerate(row):
            if is_narrow and not column:
                segments.append(Segment("  " if row is rows[0] else f"{cell}\n  "))
                continue
            padding = " " * (widths[column] - cell_len(cell))
            text = padding + cell if column == _STEPS else cell + padding
            style = "dim" if row is rows[0] else STATUS_STYLES[cell] if column == _STATUS else ""
            if any(row[column:]):
                text = f"{text}  " if any(row[column + 1 :]) else text.rstrip()
                segments.append(Segment(text, Style.parse(style) if style else None))
        segments.append(Segment.line())
    console.print(Segments(segments), soft_wrap=True)
    if console.is_terminal:  # A pipe gets only the table, for grep or wc.
        _print_next(console, runs if sorted_by else runs[::-1], "best" if sorted_by else "latest")


def _print_next(console: Console, runs: list[ListedRun], which: str) -> None:
    first_two = [shell_path(run.result.run_dir) for run in runs[:2] if run.result.run_dir]
    commands = [(f"dlctl status {first_two[0]}", f"the {which} run")]
    if first_two[1:]:
        commands.append((f"dlctl compare {' '.join(first_two)}", f"the {which} two"))
    print_next_commands(console, commands)


def _cells(run: ListedRun, sorted_by: str | None) -> list[str]:
    result = run.result
    assert result.run_dir
    names = [sorted_by or main_metric(result.metrics)]
    if result.best and not sorted_by:
        names.append(f"best.{result.best['metric']}")
    metrics = result.all_metrics
    return [
        result.run_dir.name,
        result.status,
        f"{result.steps:,}" if result.steps else "",
        time.strftime("%m-%d %H:%M", time.localtime(run.last_event_at)),
        format_metrics({name: metrics[name] for name in names if name and name in metrics}),
        ", ".join(result.tags),
    ]
