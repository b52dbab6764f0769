"""This module writes and reads the shards of examples that the launcher exports for its hosts.

A shard holds packed examples end to end, then a table of their offsets, then their count. The
offsets and the count are int64.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from dlctl.data.sources.tensor_files import read_bytes
from dlctl.model.packing import pack, unpack

SHARD_BYTES = 64 << 20
_INT64_BYTES = 8


def write_shards(examples: Iterable[Any], folder: Path, shard_bytes: int = SHARD_BYTES) -> int:
    """Write examples into a new folder of shards, and return how many there were."""
    folder.mkdir(parents=True)
    packed_examples, count = map(pack, examples), 0
    for number, first in enumerate(packed_examples):
        ends = [0]
        with (folder / f"{number:06}.shard").open("wb") as file:
            for packed in itertools.chain([first], packed_examples):
                ends.append(ends[-1] + file.write(packed.numpy().data))
                if ends[-1] >= shard_bytes:
                    break
            file.write(torch.tensor([*ends, len(ends) - 1]).numpy().data)
        count += len(ends) - 1
    return count


class ExportedDataset:
    """This data set reads exported shards. Its memory does not grow with the number of examples."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(folder.glob("*.shard"))
        sizes = [path.stat().st_size for path in self._paths]
        counts = [
            _read_int64(path, size - _INT64_BYTES, 1)[0]
            for path, size in zip(self._paths, sizes, strict=True)
        ]
        self._tables = [
            size - (count + 2) * _INT64_BYTES for size, count in zip(sizes, counts, strict=True)
        ]
        self._starts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        shard = bisect.bisect_right(self._starts, index) - 1
        entry = self._tables[shard] + (index - self._starts[shard]) * _INT64_BYTES
        start, end = _read_int64(self._paths[shard], entry, 2)
        return unpack(read_bytes(self._paths[shard], start, end - start))


def _read_int64(path: Path, start: int, count: int) -> list[int]:
    return read_bytes(path, start, count * _INT64_BYTES).view(torch.int64).tolist()
