"""This module measures the RAM that a task's process needs before it holds any tensor."""

from __future__ import annotations

import resource
import sys
from pathlib import Path
from typing import NamedTuple

_MIB = 1 << 20
_ROUNDING_BYTES = 16 * _MIB
_MODULE_BYTES = 48 << 10
_MAPPED_CODE_BYTES = 56 * _MIB
"""The size of the pages of torch's libraries that a task executes."""


def _resident_bytes() -> int:
    """Count mapped files as a constant, so that weights mapped for the trace are left out."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        _, resident, mapped = map(int, statm.read_text().split()[:3])
        return (resident - mapped) * resource.getpagesize() + _MAPPED_CODE_BYTES
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class ProcessGrowth(NamedTuple):
    """How much the process has grown, in resident bytes and in imported modules."""

    resident: int = 0
    modules: int = 0

    @classmethod
    def so_far(cls) -> ProcessGrowth:
        return cls(_resident_bytes(), len(sys.modules))

    def plus(self, before: ProcessGrowth, after: ProcessGrowth) -> ProcessGrowth:
        return ProcessGrowth(
            *(total + b - a for total, a, b in zip(self, before, after, strict=True))
        )


class ProcessBaseline:
    """The RAM that Python and the imported libraries take.

    It is measured on this process, which has imported what a task will and built an unbacked model.
    """

    def __init__(self, without: ProcessGrowth) -> None:
        """`without` is what data sets have added to the process so far."""
        self._resident = _resident_bytes() - without.resident
        self._modules = len(sys.modules) - without.modules

    def size(self) -> int:
        """Return the baseline, rounded so that the same run file gives the same report.

        Modules that were imported after the measurement count as a fixed size each. Measuring again
        would include the data set that was built with them.
        """
        later = (len(sys.modules) - self._modules) * _MODULE_BYTES
        return round((self._resident + later) / _ROUNDING_BYTES) * _ROUNDING_BYTES
