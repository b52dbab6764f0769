"""Prints the result of `dlctl cluster check` as tables of hosts, GPUs and links."""

from __future__ import annotations

from collections import defaultdict

from rich.console import Console
from rich.table import Table

from dlctl.cli.render.console import plain
from dlctl.hosts.cluster_check import GIGABIT, ClusterCheck, DeviceReport, HostReport
from dlctl.spec.units import format_duration, format_size

_EXAMPLE_GRADIENT_BYTES = 4 * 25_000_000


def print_cluster_check(console: Console, check: ClusterCheck) -> None:
    hosts = _table("host", "ssh", "python", "cores", "memory", "disk", "clock")
    for name, report in check.hosts.items():
        hosts.add_row(
            plain(name), *map(plain, _host_cells(report)) if report else [plain("failed", "red")]
        )
    console.print(hosts)
    _print_gpus(console, check)
    if check.links:
        links = _table("from", "to", "address", "bandwidth")
        addresses = {name: report["address"] for name, report in check.hosts.items() if report}
        for (source, target), speed in check.links.items():
            cells = source, target, addresses[target], format_bandwidth(speed)
            links.add_row(*map(plain, cells))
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
    probed = {name: report for name, report in check.hosts.items() if report}
    if not probed:
        return
    table = _table("host", "torch", "driver", "gpus", "free", "works")
    for name, report in probed.items():
        verdict = plain("no", "red") if report["problem"] else plain("yes", "green")
        table.add_row(plain(name), *map(plain, _gpu_cells(report)), verdict)
    console.print("", table)
    if sum(not report["problem"] for report in probed.values()) > 1:
        can = "work" if check.builds_match else "cannot work"
        which = "the other" if any(report["problem"] for report in probed.values()) else "these"
        console.print(f"The torch builds of {which} hosts {can} together.")


def _gpu_cells(report: HostReport) -> list[str]:
    torch = f"{report['torch']} ({report['torch_backend']})" if report["torch"] else "none"
    if report["torch_to_install"]:
        torch += f" (gets {report['torch_to_install']})"
    compat = f" (compat {report['compat_driver']})" if report["compat_driver"] else ""
    kinds: dict[str, list[DeviceReport]] = defaultdict(list)
    for gpu in report["devices"]:
        capability = f" ({gpu['capability']})" if gpu["capability"] else ""
        kinds[f"{gpu['name'] or 'GPU'}{capability}"].append(gpu)
    return [
        torch,
        (report["driver"] or "none") + compat,
        "\n".join(f"{len(gpus)} × {kind}" for kind, gpus in kinds.items()) or "none",
        "\n".join(map(_free_memory, kinds.values())),
    ]


def _free_memory(gpus: list[DeviceReport]) -> str:
    """Format the range of free memory, from the fullest GPU to the emptiest."""
    free = sorted(gpu["free_bytes"] for gpu in gpus if gpu["free_bytes"] is not None)
    return " to ".join(dict.fromkeys(map(format_size, free[:1] + free[-1:]))) or "unknown"


def _table(*headings: str) -> Table:
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for column in table.columns:
        column.overflow = "fold"
    return table


def _host_cells(report: HostReport) -> list[str]:
    return [
        f"{report['ssh_seconds']:.2f}s",
        report["python_version"],
        str(report["cores"]),
        "unknown" if report["memory_bytes"] is None else format_size(report["memory_bytes"]),
        format_size(report["disk_bytes"]),
        f"{report['clock_offset_seconds']:+.2f}s",
    ]


def format_bandwidth(speed: float) -> str:
    gigabits = speed / GIGABIT
    return f"{gigabits:.1f} Gbit/s" if gigabits >= 1 else f"{1000 * gigabits:.3g} Mbit/s"
