"""This module reads the JSON lines that a script appends to the file named by DLCTL_METRICS."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...protocol.metric_rows import (
    MAX_NAME_LENGTH,
    MAX_NAMES,
    MetricNames,
    MetricRow,
    metrics_events,
)
from ...protocol.task_events import MetricsEvent

_READ_BYTES = 1 << 22
_MAX_LINE_BYTES = 1 << 16
_MAX_STEP = 1 << 53


class MetricsFile:
    """Follows one task's metrics file. A line that is not a JSON object is skipped and counted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._offset = self._lines = self._broken = self._first_broken = 0
        self._last_bytes = self._partial_line = b""
        self._last_step = 0
        self._names = MetricNames()

    def read(self, step: int | None) -> list[MetricsEvent]:
        """Return events for the new whole lines. `step` is for a line that has no step itself.

        With None, such a line counts as one more step.
        """
        data = self._read_piece()
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[: _MAX_LINE_BYTES + 1]
        return self._events(lines, step)

    def read_rest(self, step: int | None) -> list[MetricsEvent]:
        """Return events for all that is left once the script has ended."""
        events, end = self.read(step), 0
        with contextlib.suppress(OSError):
            end = self.path.stat().st_size
        for _ in range(self._offset, end, _READ_BYTES):
            events += self.read(step)
        return events + self._events([self._partial_line], step)

    def warnings(self) -> list[str]:
        """Say what has been skipped."""
        found = []
        if self._broken:
            lines = "1 line that is" if self._broken == 1 else f"{self._broken:,} lines that are"
            found.append(
                f"skipped {lines} not a JSON object, from line {self._first_broken:,}; "
                'write lines like {"step": 10, "loss": 0.5}'
            )
        if self._names.has_refused:
            found.append(
                f"only the first {MAX_NAMES} names of up to {MAX_NAME_LENGTH} characters are kept"
            )
        return found

    def _read_piece(self) -> bytes:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            known = len(self._last_bytes)
            if os.pread(file.fileno(), known, self._offset - known) != self._last_bytes:
                # The script has written the file anew, and not appended to it.
                self._offset, self._last_bytes = 0, b""
                self._partial_line += b"\n" if self._partial_line else b""
            data = os.pread(file.fileno(), _READ_BYTES, self._offset)
            self._offset += len(data)
            self._last_bytes = (self._last_bytes + data)[-256:]
            return data
        return b""

    def _events(self, lines: list[bytes], step: int | None) -> list[MetricsEvent]:
        rows = []
        for line in lines:
            self._lines += 1
            if not line.strip():
                continue
            try:
                rows.append(self._parse(line, step))
            except (ValueError, OverflowError, RecursionError):
                self._broken += 1
                self._first_broken = self._first_broken or self._lines
        return metrics_events(rows)

    def _parse(self, line: bytes, step: int | None) -> MetricRow:
        fields = json.loads(line) if len(line) <= _MAX_LINE_BYTES else None
        if not isinstance(fields, dict):
            raise ValueError
        numbers = dict(_numbers_in(fields))
        if 0 <= (own_step := numbers.pop("step", -1)) < _MAX_STEP:
            step = int(own_step)
        self._last_step = self._last_step + 1 if step is None else step
        return self._last_step, {n: value for n, value in numbers.items() if self._names.admit(n)}


def _numbers_in(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the numbers, with those of a nested object under names like `eval/f1`."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + name, float(value)
