"""The RAM that a task needs before it holds any tensor."""

from __future__ import annotations

import resource
import sys
from pathlib import Path
from typing import NamedTuple

_MIB = 1 << 20
_GRAIN = 16 * _MIB
_MODULE_BYTES = 48 << 10
_MAPPED_CODE_BYTES = 56 * _MIB
"""The pages of torch's libraries that a task runs."""


def _resident_bytes() -> int:
    """Mapped files are a constant here, as weights that were mapped to be traced do not count."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        _, resident, mapped = map(int, statm.read_text().split()[:3])
        return (resident - mapped) * resource.getpagesize() + _MAPPED_CODE_BYTES
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class ProcessGrowth(NamedTuple):
    """This is how much the process has grown, in resident bytes and in imported modules."""

    resident: int = 0
    modules: int = 0

    @classmethod
    def so_far(cls) -> ProcessGrowth:
        return cls(_resident_bytes(), len(sys.modules))

    def plus(self, before: ProcessGrowth, after: ProcessGrowth) -> ProcessGrowth:
        return ProcessGrowth(*(own + b - a for own, a, b in zip(self, before, after, strict=True)))


class ProcessBaseline:
    """Read off this process, which has imported what a task will, and built a hollow model."""

    def __init__(self, without: ProcessGrowth) -> None:
        """`without` is what data sets have added to the process so far."""
        self._resident = _resident_bytes() - without.resident
        self._modules = len(sys.modules) - without.modules

    def size(self) -> int:
        """Later imports are counted, not weighed: the data set that they came with is not ours.

        It is rounded, so that the same run file gives the same report."""
        later = (len(sys.modules) - self._modules) * _MODULE_BYTES
        return round((self._resident + later) / _GRAIN) * _GRAIN
