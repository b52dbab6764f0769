"""Configures a task's memory allocator, and reads the task's peak memory."""

from __future__ import annotations

import ctypes
import resource
import sys

import torch

from dlctl.protocol.task_specs import TaskMemoryEntry

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_allocator(device: torch.device, estimate: TaskMemoryEntry | None) -> None:
    """Set glibc's malloc to the policy that the memory report assumed.

    Keeping freed memory makes a small model's steps much faster. For a large model it would add
    half the size of the tensors, so large blocks are returned to the system at once.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None or device.type != "cpu":
        return
    pooled = estimate is None or estimate.get("pools_memory", True)
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB if pooled else _MIB // 4)
    mallopt(_M_TRIM_THRESHOLD, 256 * _MIB if pooled else 8 * _MIB)


def peak_bytes(device: torch.device) -> int:
    """Return this task's peak reserved GPU memory or, on a CPU, its peak resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
