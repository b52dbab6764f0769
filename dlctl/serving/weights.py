"""Holds a private copy of the weights that are served, which no other process can change."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from dlctl.errors import HostError
from dlctl.protocol.files import CHUNK_BYTES
from dlctl.protocol.paths import cache_folder

Writer = Callable[[IO[bytes]], object]
"""Writes the contents of one file."""


class Weights:
    """The files of one model version.

    They are unlinked temporary files, so they disappear with this process, however it ends.
    """

    def __init__(self, source: str, writers: Mapping[str, Writer]) -> None:
        self.source = source
        """Where the weights came from, for messages."""
        self.files: dict[str, IO[bytes]] = {}
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            for name, write in writers.items():
                file = self.files[name] = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                write(file)
                file.flush()
        except OSError as error:
            self.close()
            hint = f"check that it is there, and the space in {cache_folder()}"
            raise HostError(f"cannot copy {source}: {error.strerror}", hint) from None

    @classmethod
    def copy_from(cls, source: str, paths: list[Path]) -> Weights:
        def writer(path: Path) -> Writer:
            def write(copy: IO[bytes]) -> None:
                with path.open("rb") as original:
                    shutil.copyfileobj(original, copy, CHUNK_BYTES)

            return write

        return cls(source, {path.name: writer(path) for path in paths})

    def paths(self) -> dict[str, str]:
        """Return a path for each file. The paths work only in this process."""
        return {name: f"/dev/fd/{file.fileno()}" for name, file in self.files.items()}

    def chunks(self, name: str) -> Iterator[bytes]:
        """Read one file. Several threads may read the same file at once."""
        offset = 0
        while chunk := os.pread(self.files[name].fileno(), CHUNK_BYTES, offset):
            offset += len(chunk)
            yield chunk

    def close(self) -> None:
        for file in self.files.values():
            file.close()
