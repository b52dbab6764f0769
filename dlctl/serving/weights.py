"""A version's weights, held where nothing can change or remove them."""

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


class Weights:
    """Its files have no names, so they go with this process however it ends."""

    def __init__(self, origin: str, writers: Mapping[str, Writer]) -> None:
        self.source = origin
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
            raise HostError(f"cannot copy {origin}: {error.strerror}", hint) from None

    @classmethod
    def copied(cls, origin: str, paths: list[Path]) -> Weights:
        def writer(path: Path) -> Writer:
            def write(copy: IO[bytes]) -> None:
                with path.open("rb") as source:
                    shutil.copyfileobj(source, copy, CHUNK_BYTES)

            return write

        return cls(origin, {path.name: writer(path) for path in paths})

    def paths(self) -> dict[str, str]:
        """For this process."""
        return {name: f"/dev/fd/{file.fileno()}" for name, file in self.files.items()}

    def chunks(self, name: str) -> Iterator[bytes]:
        offset = 0
        while chunk := os.pread(self.files[name].fileno(), CHUNK_BYTES, offset):
            offset += len(chunk)
            yield chunk

    def close(self) -> None:
        for file in self.files.values():
            file.close()
