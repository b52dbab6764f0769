"""This module reads what a run's tasks printed."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from dlctl.records.folder import RunFolder

_PIECE_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 20


class LogReader:
    """This reads the logs of all tasks, or of one, as pairs of a task and a small piece of text.

    Each iteration yields the text that was added since the last. A very long line is split.
    """

    def __init__(self, folder: RunFolder, task: str | None = None) -> None:
        self._folder, self._task = folder, task
        self._offsets: dict[Path, int] = {}

    def tasks(self) -> dict[str, Path]:
        """Return the path of each task's log, in task order."""
        named = (path.stem.rpartition("-") for path in self._folder.logs.glob("*-*.log"))
        tasks = sorted((job, int(index)) for job, _, index in named if index.isdigit())
        return {name: self._folder.log(name) for name in (f"{job}:{n}" for job, n in tasks)}

    def skip_to_end(self) -> None:
        self._offsets = {path: path.stat().st_size for path in self.tasks().values()}

    def next_pieces(self) -> list[tuple[str, str]]:
        """Return at most one piece for each task, for a caller that has other work too."""
        return [(task, text) for task, path in self._selected_logs() if (text := self._read(path))]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for task, path in self._selected_logs():
            # Stop at the present end, or a task that keeps printing would starve the others.
            end = path.stat().st_size
            while self._offsets.get(path, 0) < end and (text := self._read(path)):
                yield task, text

    def _selected_logs(self) -> list[tuple[str, Path]]:
        return [each for each in self.tasks().items() if self._task in (None, each[0])]

    def _read(self, path: Path) -> str:
        offset = self._offsets.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(_PIECE_BYTES) + file.readline(_LONGEST_LINE_BYTES)
        text, used = codecs.utf_8_decode(data, "replace")  # A cut character waits for its rest.
        self._offsets[path] = offset + used
        return text
