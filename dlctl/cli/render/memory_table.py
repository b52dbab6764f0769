"""Prints the memory report as tables, followed by its verdict."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dlctl.cli.render.console import plain
from dlctl.memory.report import MemoryReport
from dlctl.spec.units import format_size
from dlctl.views.memory_summary import CACHE_LEGEND, facts, label, layer_rows, task_groups, verdict

_MAX_LAYERS = 24
_MAX_TASKS = 12
_BAR_WIDTH = 30
_VERDICT_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


def print_report(console: Console, report: MemoryReport) -> None:
    tables = [_facts(report), _types(report, console), *_layers(report)]
    if len(report.tasks) > 1 or report.device != "cpu":
        tables.append(_tasks(report))
    for table in [*tables, _assumptions(report)]:
        console.print(table)
        console.print()
    if report.plan_yaml:
        console.print(plain("The plan, to paste into the run file:", "bold"))
        console.print(plain(report.plan_yaml), soft_wrap=True)


def print_verdict(console: Console, report: MemoryReport) -> None:
    console.print(plain(verdict(report), _VERDICT_STYLES[report.fits]), soft_wrap=True)
    for remedy in report.remedies:
        console.print(plain(f"  {remedy}"), soft_wrap=True)


def _table(*headings: str, right: tuple[int, ...] = ()) -> Table:
    table = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for position, heading in enumerate(headings):
        numeric = position in right
        table.add_column(
            heading, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    return table


def _facts(report: MemoryReport) -> Table:
    table = _table("", "")
    table.columns[0].no_wrap = True
    for name, text in facts(report):
        table.add_row(plain(name, "bold"), plain(text))
    return table


def _types(report: MemoryReport, console: Console) -> Table:
    table = _table("At the peak", "Size", "Share", "", right=(1, 2))
    mark = "#" if console.options.ascii_only else "█"
    for name, size in report.by_type.items():
        if size:
            share = size / report.peak_bytes
            bar = Text(mark * round(share * _BAR_WIDTH), "cyan")
            table.add_row(label(name), format_size(size), f"{share:.0%}", bar)
    return table


def _layers(report: MemoryReport) -> list[Table | Text]:
    table = _table("Layer", "Parameters", "At peak", "Kept", "Cache", right=(1, 2, 3))
    table.columns[-1].no_wrap = True
    notes: list[str] = []
    for row in layer_rows(report, _MAX_LAYERS):
        note = None if (row.cache_note or "").startswith("in the segment") else row.cache_note
        if note and note not in notes:
            notes.append(note)
        kind = f" {row.type}" + (f" ×{row.count}" if row.count > 1 else "")
        name = " " * row.depth, plain(row.name), plain(kind, "dim")
        table.add_row(
            Text.assemble(*name, no_wrap=True, overflow="ellipsis"),
            f"{row.parameters:,}" if row.parameters else "",
            format_size(row.peak_bytes) if row.peak_bytes else "",
            format_size(row.kept_bytes) if row.kept_bytes else "",
            row.cache_mode + (f" ({notes.index(note) + 1})" if note else ""),
        )
    legend = ["Kept is what the forward pass leaves for the backward pass.", CACHE_LEGEND]
    legend += [f"({number}) {note}" for number, note in enumerate(notes, 1)]
    return [table, plain("\n".join(legend), "dim")]


def _tasks(report: MemoryReport) -> Table:
    table = _table("Task", "Host", "Memory", "Required", "Budget", "Fits", right=(3, 4))
    groups = sorted(task_groups(report), key=lambda group: group[1].fits is not False)
    for name, task in groups[:_MAX_TASKS]:
        for position, needed in enumerate(task.requirements):
            table.add_row(
                plain("" if position else name),
                plain("" if position else task.host),
                needed.memory,
                format_size(needed.required_bytes),
                "unknown" if needed.budget_bytes is None else format_size(needed.budget_bytes),
                {True: Text("yes", "green"), False: Text("no", "red"), None: Text("?")}[
                    needed.fits
                ],
            )
    if groups[_MAX_TASKS:]:
        table.add_row(f"{len(groups) - _MAX_TASKS} more in --json")
    return table


def _assumptions(report: MemoryReport) -> Table:
    table = _table("", "")
    table.columns[0].no_wrap = True
    for position, assumption in enumerate(report.assumptions):
        table.add_row(plain("" if position else "Assumed", "bold"), plain(assumption, "dim"))
    return table
