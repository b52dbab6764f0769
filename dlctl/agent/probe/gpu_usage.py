"""Finds each GPU's load, and the programs that are using it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..claim_files import user_name
from . import hardware, nvidia_smi

if TYPE_CHECKING:
    from ...protocol.gpu_usage import GpuProcess, GpuUsage

_LOAD = ("gpu", ["uuid", "utilization.gpu"])
_PROGRAMS = ("compute-apps", ["gpu_uuid", "pid", "used_memory", "process_name"])
_NOT_WORK = ("nvidia-cuda-mps-server", "Xorg", "gnome-remote-desktop-daemon")
"""These stay on a GPU that no one computes on."""


def read(environment: Mapping[str, str]) -> list[GpuUsage]:
    """Carry out `ReadGpuUsage`. Raises RuntimeError if the GPUs cannot be listed."""
    with ThreadPoolExecutor() as pool:
        extra = pool.map(lambda query: _rows(query[0], query[1], environment), [_LOAD, _PROGRAMS])
        report, (loads, programs) = nvidia_smi.query(environment), extra
    if report.error:
        raise RuntimeError("; ".join(report.error))
    usage: list[GpuUsage] = []
    for device, gpu in report.gpus.items():
        load = next((row[1] for row in loads if row[0] == gpu.uuid), "")
        processes = [_process(row) for row in programs if row[0] == gpu.uuid and row[1].isdigit()]
        is_computing = any(each["name"] not in _NOT_WORK for each in processes)
        usage.append(
            {
                "device": device,
                "uuid": gpu.uuid,
                "name": gpu.name,
                "total_bytes": gpu.total_bytes,
                "free_bytes": gpu.free_bytes,
                "utilization": int(load) if load.isdigit() else None,
                "processes": processes,
                "is_busy": is_computing or hardware.is_busy(gpu),
            }
        )
    return usage


def _rows(subject: str, fields: Sequence[str], environment: Mapping[str, str]) -> list[list[str]]:
    """Return nothing where nvidia-smi cannot tell, as in some containers."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        code, output = nvidia_smi.run(fields, environment, subject)
        rows = (line.split(",", len(fields) - 1) for line in output.splitlines() if not code)
        return [[cell.strip() for cell in row] for row in rows if len(row) == len(fields)]
    return []


def _process(row: list[str]) -> GpuProcess:
    _, pid, mebibytes, path = row
    user = None
    with contextlib.suppress(OSError):  # the process may be in another container
        user = user_name(os.stat(f"/proc/{pid}").st_uid)
    used_bytes = int(mebibytes) << 20 if mebibytes.isdigit() else None
    return {"pid": int(pid), "name": os.path.basename(path), "user": user, "used_bytes": used_bytes}
