"""Prints the output of `dlctl compare`, with a numbered column for each run."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dlctl.cli.render.console import one_line, plain
from dlctl.views.comparison import Comparison

_LABEL_WIDTH, _CELL_WIDTH = 28, 12


def print_comparison(console: Console, comparison: Comparison) -> None:
    """Runs that do not fit beside the others go into a further table."""
    count, sections = len(comparison.names), comparison.sections()
    for number, name in enumerate(comparison.names, 1):
        console.print(Text.assemble((f"#{number}  ", "dim"), plain(name)), soft_wrap=True)
    per_table = max(2, (console.width - _LABEL_WIDTH) // _CELL_WIDTH)
    for first in range(0, count, per_table):
        shown = range(first, min(first + per_table, count))
        table = Table(box=None, pad_edge=False, header_style="dim")
        for heading in ("", *(f"#{index + 1}" for index in shown)):
            table.add_column(heading, overflow="fold")
        for title, rows in sections.items():
            table.add_row(Text(title if rows else "the settings are the same", "bold"))
            for label, cells in rows:
                table.add_row(
                    *(Text(one_line(each)) for each in [f"  {label}", *(cells[n] for n in shown)])
                )
        console.print()
        console.print(table)
    console.print(plain(f"\n{comparison.describe_code()}"), soft_wrap=True)
