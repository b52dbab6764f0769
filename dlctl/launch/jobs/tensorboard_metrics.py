"""Turns the scalars that a script writes for TensorBoard into the run's metrics."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath

from dlctl.errors import HostError
from dlctl.hosts.host import Host
from dlctl.protocol import file_tree, files, rpc, script_rpc
from dlctl.protocol.metric_rows import MetricNames, MetricRow, metrics_events
from dlctl.protocol.output_names import is_event_file
from dlctl.protocol.paths import CODE
from dlctl.protocol.task_events import MetricsEvent
from dlctl.records.folder import RunFolder
from dlctl.views.tfevents import HEADER_BYTES, record_size, scalars_in

_POLL_SECONDS = 1.0
_PAUSE_FACTOR = 50
_READ_BYTES = 1 << 18
"""A record that is larger than this is an image or the like, and is skipped unread."""
_WRITER = re.compile(r"tfevents\.\d+\.(.*\.\d+)\.\d+")
"""Finds the host and process ID in a file's name."""

ReadFile = Callable[[str, int, int], bytes]
"""Returns the bytes of the named output at an offset, up to a size."""


class TensorBoardMetrics:
    """Reads each record once: from rank 0's host while the script runs, and then from outputs/.

    `offsets` says how far earlier supervisors have read each file.
    """

    def __init__(
        self, paths: list[str], folder: RunFolder, offsets: Mapping[str, int] | None = None
    ) -> None:
        self._paths, self._folder = paths, folder
        self._offsets = dict(offsets or {})
        self._damaged: set[str] = set()
        self._first_file_of: dict[tuple[str, str], PurePosixPath] = {}
        self._names = MetricNames()
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def follow(self, host: Host, on_event: Callable[[MetricsEvent], None]) -> None:
        """Read from the host in a thread, until `stop`."""
        self.stop()
        stopped = self._stopped = threading.Event()

        def read(name: str, offset: int, size: int) -> bytes:
            return host.client.call(rpc.ReadChunk(path=f"{CODE}/{name}", offset=offset, size=size))

        def poll() -> None:
            pause = _POLL_SECONDS
            while not stopped.wait(pause):
                began = time.monotonic()
                with contextlib.suppress(HostError), self._lock:
                    sizes = host.client.call(script_rpc.ListEventFiles(paths=self._paths))
                    pause = max(_POLL_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
                    for event in self._read_new(sizes, read, stopped):
                        on_event(event)

        threading.Thread(target=poll, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def read_fetched(self) -> list[MetricsEvent]:
        """Stop following, and return the rest from the run folder's outputs."""
        self.stop()
        outputs = self._folder.outputs

        def read(name: str, offset: int, size: int) -> bytes:
            return files.read_chunk(outputs / name, offset, size)

        with self._lock:
            stats = file_tree.scan(outputs).items()
            sizes = {name: status.st_size for name, status in stats if is_event_file(name, status)}
            return list(self._read_new(sizes, read, threading.Event()))

    def _read_new(
        self, sizes: Mapping[str, int], read: ReadFile, stopped: threading.Event
    ) -> Iterator[MetricsEvent]:
        # A file's name begins with its time. One that came with the project is another run's.
        for name in sorted(sizes.keys() - self._damaged, key=lambda n: PurePosixPath(n).name):
            if (self._folder.code / name).exists():
                continue
            while (offset := self._offsets.get(name, 0)) < sizes[name] and not stopped.is_set():
                rows = self._parse(name, read(name, offset, _READ_BYTES))
                if events := metrics_events(rows):
                    events[-1]["file"] = name, self._offsets[name]
                yield from events
                if self._offsets.get(name, 0) == offset:
                    break

    def _parse(self, name: str, data: bytes) -> list[MetricRow]:
        """Parse the whole records in `data`, and move the file's offset past them."""
        rows: list[MetricRow] = []
        at = 0
        while at + HEADER_BYTES <= len(data):
            try:
                size = record_size(data[at : at + HEADER_BYTES])
            except ValueError:
                self._damaged.add(name)
                break
            if size <= _READ_BYTES and at + size > len(data):
                break
            for step, tag, value in scalars_in(data[at : at + size]):
                if self._names.admit(metric := self._metric_name(name, tag)):
                    rows.append((step, {metric: value}))
            at += size
        self._offsets[name] = self._offsets.get(name, 0) + at
        return rows

    def _metric_name(self, name: str, tag: str) -> str:
        """Return the tag, with its folder's name if that tells it from another.

        One process may write a tag in several folders, as `add_scalars` does.
        """
        path = PurePosixPath(name)
        if not (writer := _WRITER.search(path.name)) or not self._names.admit(tag):
            return tag
        first = self._first_file_of.setdefault((writer[1], tag), path)
        return tag if first.parent == path.parent else f"{path.parent.name}/{tag}"
