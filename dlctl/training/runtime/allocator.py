"""A task's own memory: how its allocator is set up, and the most that it held."""

from __future__ import annotations

import ctypes
import resource
import sys
from typing import Any

import torch

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_allocator(device: torch.device, task_report: dict[str, Any] | None) -> None:
    """Set glibc's malloc to the policy that the memory report reckoned with.

    Keeping freed memory makes a small model's steps much faster. A large model would waste half
    as much again as its tensors take, so it hands large blocks back at once.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None or device.type != "cpu":
        return
    pooled = task_report is None or task_report.get("pools_memory", True)
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB if pooled else _MIB // 4)
    mallopt(_M_TRIM_THRESHOLD, 256 * _MIB if pooled else 8 * _MIB)


def peak_bytes(device: torch.device) -> int:
    """The most that this task has held on its device; on a CPU, its resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
