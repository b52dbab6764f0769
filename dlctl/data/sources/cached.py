"""This module implements `data.storage`: it caches examples in a file once they are loaded.

A task's loader processes share the file. It has no name and never leaves the task, so it is safe
to store examples in it with pickle.
"""

from __future__ import annotations

import io
import mmap
import multiprocessing
import os
import pickle
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from dlctl.data.sources.prebatched import load_item
from dlctl.data.sources.tensor_files import read_bytes
from dlctl.errors import SettingError, TrainingError
from dlctl.model.packing import pack, unpack

_LENGTH_BYTES = 8


class CachedDataset:
    """This wraps a map-style data set, and loads each of its examples only once."""

    def __init__(self, dataset: Any, file: IO[bytes], seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._records = _Records(file)
        self._starts = _shared_zeros(len(dataset))
        """Each example's offset in the file, or 0 until it is cached."""

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        if start := int(self._starts[index]):
            return self._records.read(start)[0]
        example = load_item(self._dataset, index, self._seed)
        self._starts[index] = self._records.add(example)
        return example


class CachedStream(IterableDataset[Any]):
    """This wraps a stream. After one complete pass, it replays the cached examples in order."""

    def __init__(self, stream: Any, file: IO[bytes]) -> None:
        self.items = stream
        self._records = _Records(file)
        self._is_complete = _shared_zeros(1)

    def __iter__(self) -> Iterator[Any]:
        if self._is_complete[0]:
            yield from self._records
            return
        self._records.clear()
        for example in self.items:
            self._records.add(example)
            yield example
        self._is_complete[0] = True


class _Records:
    """This is an append-only file of pickled examples, which forked processes can share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end = multiprocessing.get_context("fork").Value("q", _LENGTH_BYTES)

    def clear(self) -> None:
        self._end.value = _LENGTH_BYTES

    def add(self, example: Any) -> int:
        """Append an example, and return its offset."""
        data = _pickled(example)
        record = len(data).to_bytes(_LENGTH_BYTES, "little") + data
        with self._end.get_lock():
            start = self._end.value
            self._end.value += len(record)
        try:
            written = 0
            while written < len(record):
                written += os.pwrite(self._file.fileno(), record[written:], start + written)
        except OSError as error:
            hint = "free some space on the host, or set data.storage: none"
            raise TrainingError(f"data.storage cannot keep more: {error.strerror}", hint) from None
        return start

    def read(self, start: int) -> tuple[Any, int]:
        """Return the example at this offset, and the offset of the next."""
        size = int.from_bytes(os.pread(self._file.fileno(), _LENGTH_BYTES, start), "little")
        data = read_bytes(self._file, start + _LENGTH_BYTES, size)
        return pickle.loads(data.numpy().data), start + _LENGTH_BYTES + size

    def __iter__(self) -> Iterator[Any]:
        start = _LENGTH_BYTES
        while start < self._end.value:
            example, start = self.read(start)
            yield example


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The default pickle of a row would hold the whole tensor that the row is a view of.
        if type(value) is Tensor and not value.is_nested and not value.is_quantized:
            return _unpacked, (pack(value).numpy(),)
        return NotImplemented


def _unpacked(packed: np.ndarray[Any, Any]) -> Tensor:
    return unpack(torch.tensor(packed))


def _pickled(example: Any) -> bytes:
    data = io.BytesIO()
    try:
        _Pickler(data, pickle.HIGHEST_PROTOCOL).dump(example)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        hint = "return examples that can be pickled, or set data.storage: none"
        raise SettingError(("data", "storage"), f"cannot keep an example: {error}", hint) from None
    return data.getvalue()


def _shared_zeros(count: int) -> np.ndarray[Any, Any]:
    """Return an array of zeros that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, 8 * max(count, 1)), np.int64)[:count]
