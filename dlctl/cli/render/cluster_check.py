"""Prints the result of `dlctl cluster check` as tables of hosts, GPUs and links."""

from __future__ import annotations

from collections import defaultdict

from rich.console import Console
from rich.table import Table

from dlctl.cli.render.console import plain
from dlctl.hosts.cluster_check import GIGABIT, ClusterCheck
from dlctl.protocol.frames import JsonObject
from dlctl.spec.units import format_duration, format_size

_EXAMPLE_GRADIENT_BYTES = 4 * 25_000_000


def print_cluster_check(console: Console, check: ClusterCheck) -> None:
    hosts = _table("host", "ssh", "python", "cores", "memory", "disk", "clock")
    for name, facts in check.hosts.items():
        hosts.add_row(
            plain(name), *map(plain, _host_cells(facts)) if facts else [plain("failed", "red")]
        )
    console.print(hosts)
    _print_gpus(console, check)
    if check.links:
        links = _table("from", "to", "address", "bandwidth")
        for (first, second), speed in check.links.items():
            address = (check.hosts[second] or {})["address"]
            links.add_row(plain(first), plain(second), plain(address), _format_bandwidth(speed))
        console.print("", links)
    if strategy := check.strategy:
        console.print()
        if check.links:
            count, slowest = len(check.hosts), min(check.links.values())
            took = format_duration(2 * (count - 1) / count * _EXAMPLE_GRADIENT_BYTES / slowest)
            console.print(f"Summing the gradients of 25 million parameters would take {took}.")
        settings = ", ".join(f"{key}: {value}" for key, value in strategy.items())
        console.print(plain(f"This suits the cluster:\n  strategy: {{{settings}}}"), soft_wrap=True)


def _print_gpus(console: Console, check: ClusterCheck) -> None:
    probed = {name: facts for name, facts in check.hosts.items() if facts}
    if not probed:
        return
    table = _table("host", "torch", "driver", "gpus", "free", "works")
    for name, facts in probed.items():
        verdict = plain("no", "red") if facts["problem"] else plain("yes", "green")
        table.add_row(plain(name), *map(plain, _gpu_cells(facts)), verdict)
    console.print("", table)
    if sum(not facts["problem"] for facts in probed.values()) > 1:
        can = "work" if check.builds_match else "cannot work"
        which = "the other" if any(facts["problem"] for facts in probed.values()) else "these"
        console.print(f"The torch builds of {which} hosts {can} together.")


def _gpu_cells(facts: JsonObject) -> list[str]:
    torch = f"{facts['torch']} ({facts['torch_backend']})" if facts["torch"] else "none"
    if facts["torch_to_install"]:
        torch += f" (gets {facts['torch_to_install']})"
    compat = f" (compat {facts['compat_driver']})" if facts["compat_driver"] else ""
    kinds: dict[str, list[JsonObject]] = defaultdict(list)
    for gpu in facts["devices"]:
        capability = f" ({gpu['capability']})" if gpu["capability"] else ""
        kinds[f"{gpu['name'] or 'GPU'}{capability}"].append(gpu)
    return [
        torch,
        (facts["driver"] or "none") + compat,
        "\n".join(f"{len(gpus)} × {kind}" for kind, gpus in kinds.items()) or "none",
        "\n".join(map(_free_memory, kinds.values())),
    ]


def _free_memory(gpus: list[JsonObject]) -> str:
    """Format the range of free memory, from the fullest GPU to the emptiest."""
    free = sorted(gpu["free_bytes"] for gpu in gpus if gpu["free_bytes"] is not None)
    return " to ".join(dict.fromkeys(map(format_size, free[:1] + free[-1:]))) or "unknown"


def _table(*headings: str) -> Table:
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for column in table.columns:
        column.overflow = "fold"
    return table


def _host_cells(facts: JsonObject) -> list[str]:
    return [
        f"{facts['ssh_seconds']:.2f}s",
        facts["python_version"],
        str(facts["cores"]),
        format_size(facts["memory_bytes"]),
        format_size(facts["disk_bytes"]),
        f"{facts['clock_offset_seconds']:+.2f}s",
    ]


def _format_bandwidth(speed: float) -> str:
    gigabits = speed / GIGABIT
    return f"{gigabits:.1f} Gbit/s" if gigabits >= 1 else f"{1000 * gigabits:.3g} Mbit/s"
