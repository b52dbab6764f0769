"""What `dlctl cluster check` found, for a terminal."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table

from dlctl.agent.frames import Message
from dlctl.cli.output import plain
from dlctl.launch.survey import GIGABIT, Survey
from dlctl.spec.units import format_duration, format_size

_EXAMPLE_GRADIENT_BYTES = 4 * 25_000_000


def print_survey(console: Console, found: Survey) -> None:
    hosts = _table("host", "ssh", "python", "torch", "gpus", "cores", "memory", "disk", "clock")
    for name, facts in found.hosts.items():
        hosts.add_row(
            plain(name), *map(plain, _cells(facts)) if facts else [plain("failed", "red")]
        )
    console.print(hosts)
    if found.links:
        links = _table("from", "to", "address", "bandwidth")
        for (first, second), speed in found.links.items():
            address = (found.hosts[second] or {})["address"]
            links.add_row(plain(first), plain(second), plain(address), _rate(speed))
        console.print("", links)
    if strategy := found.strategy:
        console.print()
        if found.links:
            count, slowest = len(found.hosts), min(found.links.values())
            took = format_duration(2 * (count - 1) / count * _EXAMPLE_GRADIENT_BYTES / slowest)
            console.print(f"Summing the gradients of 25 million parameters would take {took}.")
        settings = ", ".join(f"{key}: {value}" for key, value in strategy.items())
        console.print(plain(f"This suits the cluster:\n  strategy: {{{settings}}}"), soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for column in table.columns:
        column.overflow = "fold"
    return table


def _cells(facts: Message) -> list[str]:
    free = [size for size in facts["gpus"].values() if size is not None]
    gpus = f"{len(facts['gpus'])} × {format_size(min(free))}" if free else len(facts["gpus"])
    return [
        f"{facts['ssh_seconds']:.2f}s",
        facts["python_version"],
        facts["torch"] or "none",
        str(gpus or "none"),
        str(facts["cores"]),
        format_size(facts["memory_bytes"]),
        format_size(facts["disk_bytes"]),
        f"{facts['clock_offset_seconds']:+.2f}s",
    ]


def _rate(speed: float) -> str:
    gigabits = speed / GIGABIT
    return f"{gigabits:.1f} Gbit/s" if gigabits >= 1 else f"{1000 * gigabits:.3g} Mbit/s"
