"""Prints the output of `dlctl ps`: a row for each GPU, then the queue, then how many are free."""

from __future__ import annotations

import shlex
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dlctl.cli.render.console import one_line, plain, print_next_commands
from dlctl.launch.gpu_queue.ps import HostUsage
from dlctl.spec.units import format_duration, pluralize

_GIB = 1 << 30


def print_usage(console: Console, hosts: list[HostUsage], arguments: list[str]) -> None:
    """Print the hosts' GPUs, and a `dlctl train` with these arguments that takes some."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("host", "GPU", "model", "GiB used", "load"):
        table.add_column(
            heading,
            no_wrap=True,
            justify="right" if heading in ("GiB used", "load") else "left",
            max_width=18,
        )
    table.add_column("used by", overflow="fold")
    for host in hosts:
        name = plain(host.host)
        for gpu in host.gpus:
            model = (gpu["name"] or "").removeprefix("NVIDIA ")
            load = "" if gpu["utilization"] is None else f"{gpu['utilization']}%"
            table.add_row(name, gpu["device"], plain(model), _memory(gpu), load, _users(gpu))
        on_cpus = [_run_name(run) for run in host.runs if not run["devices"]]
        if on_cpus or not (host.gpus or host.error):
            table.add_row(name, "cpu", "", "", "", plain(", ".join(on_cpus) or "no dlctl run"))
        if host.error:
            cause = host.error.removeprefix(f"{host.host}: ")
            table.add_row(name, "", "", "", "", plain(cause, "red"))
    console.print(table)
    if warm := [host for host in hosts if host.warm]:
        left = {h.host: format_duration(max(each["seconds_left"] for each in h.warm)) for h in warm}
        console.print(plain("\nkept warm: " + ", ".join(f"{h} for {t}" for h, t in left.items())))
    _print_queue(console, hosts)
    gpus = {gpu["uuid"]: gpu["free"] for host in hosts for gpu in host.gpus}
    free = sum(gpus.values())
    if gpus:
        console.print(f"\n{free} of {pluralize(len(gpus), 'GPU')} free")
        take = ["--gpus", str(free)] if free else ["--gpus", "1", "--wait", "forever"]
    else:
        console.print("\nno GPU was found")
        take = []
    print_next_commands(console, [(shlex.join(["dlctl", "train", *arguments, *take]), "")])


def _print_queue(console: Console, hosts: list[HostUsage]) -> None:
    """A run that waits on several hosts is shown once."""
    waiting = {(w["user"], w["name"], w["needs"]): w for host in hosts for w in host.waiting}
    if waiting:
        console.print("\nwaiting:")
    for number, run in enumerate(sorted(waiting.values(), key=lambda run: -run["seconds"]), 1):
        waited = format_duration(run["seconds"])
        line = f"  {number}. {_run_name(run)} needs {run['needs']}, and has waited {waited}"
        console.print(plain(line), soft_wrap=True)


def _memory(gpu: dict[str, Any]) -> str:
    if gpu["used_bytes"] is None:
        return ""
    return f"{gpu['used_bytes'] / _GIB:.1f}/{gpu['total_bytes'] / _GIB:.0f}"


def _run_name(run: dict[str, Any]) -> str:
    kind = "server " if run.get("kind") == "server" else ""
    name = one_line(run["name"] or "a dlctl run")
    return f"{kind}{name}" + (f" ({run['user']})" if run["user"] else "")


def _users(gpu: dict[str, Any]) -> Text:
    if gpu["free"]:
        return Text("free", "green")
    run = gpu["run"]
    names = [_run_name(run)] if run else []
    for process in gpu["processes"]:
        if not run or process["user"] not in (None, run["user"] or process["user"]):
            user = f"{process['user']}, " if process["user"] else ""
            names.append(f"{one_line(process['name'])} ({user}pid {process['pid']})")
    return plain(", ".join(names) or "another program")
