"""Probes this host's cores, memory and GPUs, and finds which GPUs its torch can use."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from . import gpu_support, nvidia_smi, torch_builds
from .nvidia_smi import Gpu, GpuReport
from .torch_builds import TorchBuild

if TYPE_CHECKING:
    from ...protocol.host_facts import ResourceFacts

_CGROUPS = Path("/sys/fs/cgroup")
_IDLE_GPU_BYTES = 3 << 29  # the driver's reserve and a desktop together use less than this


def resources(variables: Mapping[str, str]) -> ResourceFacts:
    """Return the host's resources, as tasks with these extra variables would find them."""
    report = nvidia_smi.query({**os.environ, **variables})
    return resources_with(report, build_for(report))


def resources_with(report: GpuReport, build: TorchBuild | None) -> ResourceFacts:
    """Return the host's resources, with those GPUs of the report that this torch can use."""
    usable, unusable, error = {}, {}, list(report.error)
    if build:
        for name, gpu in report.gpus.items():
            if reason := gpu_support.why_unusable(build, report, gpu):
                unusable[name] = reason
            else:
                usable[name] = gpu
        if unusable and not usable:
            error = [unusable["cuda:0"], *gpu_support.remedies(build, report, os.uname().machine)]
    return {
        "machine": machine_id(),
        "cores": cores(),
        "memory_bytes": available_memory(),
        "gpus": {name: gpu.free_bytes for name, gpu in usable.items()},
        "uuids": {name: gpu.uuid for name, gpu in usable.items()},
        "busy": [name for name, gpu in usable.items() if is_busy(gpu)],
        "unusable": unusable,
        "gpu_error": error,
    }


def build_for(report: GpuReport) -> TorchBuild | None:
    """Return the installed torch. Its architectures are looked up only if there is a GPU."""
    build = torch_builds.installed_build()
    if not (build and build.cuda and report.gpus):
        return build
    architectures = torch_builds.installed_architectures()
    pypi = torch_builds.pypi_build(torch_builds.base_version(build.version), os.uname().machine)
    tag = f"+cu{build.cuda.replace('.', '')}"
    is_from_pypi = build.cuda == pypi.cuda and build.version == pypi.version + tag
    return build._replace(
        architectures=architectures or (pypi.architectures if is_from_pypi else ())
    )


def torch_build() -> dict[str, str]:
    """Return torch's `version`, and `cuda` for a CUDA build. It is empty without torch."""
    build = torch_builds.installed_build()
    found = {"version": build.version, "cuda": build.cuda} if build else {}
    return {key: value for key, value in found.items() if value}


def is_busy(gpu: Gpu) -> bool:
    if gpu.free_bytes is None or gpu.total_bytes is None:
        return False
    return gpu.total_bytes - gpu.free_bytes > max(_IDLE_GPU_BYTES, gpu.total_bytes // 50)


def machine_id() -> str:
    """Return an ID that is equal for hosts that are one machine, such as its containers."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def cores() -> int:
    """Return the number of physical cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    # Hardware threads share their core's arithmetic units, so count cores, as torch does.
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    limits.append(len({_read(path) for path in siblings}) or limits[0])
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if quota[0].isdigit():
            limits.append(max(1, int(quota[0]) // int(quota[1])))
    return min(limits)


def available_memory() -> int:
    """Return the RAM that new processes can use, within the limits of this process's cgroups."""
    free = re.search(r"MemAvailable:\s+(\d+) kB", _read(Path("/proc/meminfo")))
    if not free:  # macOS
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [int(free[1]) * 1024]
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            # The page cache counts as used, but the kernel can reclaim it.
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            limits.append(max(0, int(limit) - int(used) + cached))
    return min(limits)


def oom_kill_count() -> int:
    """Return how many processes the kernel's out-of-memory killer has killed since boot."""
    found = re.search(r"(?m)^oom_kill (\d+)", _read(Path("/proc/vmstat")))
    return int(found[1]) if found else 0


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its parents, under cgroup v1 or v2."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
