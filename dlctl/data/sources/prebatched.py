"""The single examples of a data set whose items each hold several."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from dlctl.errors import SettingError
from dlctl.model.seeding import derive_seed, seed_everything


class UnbatchedStream(IterableDataset[Any]):
    """For as long as the items' sizes are not known."""

    def __init__(self, items: Any, indexed: bool) -> None:
        self.items = items
        self.has_map_style_items = indexed

    def __iter__(self) -> Iterator[Any]:
        items = self.items
        for item in (
            map(items.__getitem__, range(len(items))) if self.has_map_style_items else items
        ):
            yield from (_row(item, row) for row in range(count_rows(item)))


class UnbatchedDataset:
    """It keeps the last item, so the rows of one are best read together."""

    def __init__(self, items: Any, sizes: Sequence[int], seed: int) -> None:
        self.sizes = sizes
        self.epoch = 0
        self._items, self._seed = items, seed
        self._starts = [0, *itertools.accumulate(sizes)]
        self._last: tuple[int, int, Any] = (-1, -1, None)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        if self._last[:2] != (self.epoch, number):
            item = load_item(self._items, number, self._seed, self.epoch)
            if count_rows(item) != self.sizes[number]:
                raise _wrong(
                    f"item {number} had {self.sizes[number]} examples, and now {count_rows(item)}",
                    "keep each item's size, or return an iterable data set",
                )
            self._last = (self.epoch, number, item)
        return _row(self._last[2], index - self._starts[number])


def load_item(items: Any, number: int, seed: int, epoch: int = 0) -> Any:
    seed_everything(derive_seed(seed, "item", epoch, number))
    return items[number]


def count_rows(item: Any) -> int:
    lengths = set(_lengths(item))
    if len(lengths) != 1:
        raise _wrong(
            f"the parts of an item have {' and '.join(map(str, sorted(lengths))) or 'no'} rows",
            "give every tensor of an item one row for each of its examples",
        )
    return lengths.pop()


def _lengths(value: Any) -> Iterator[int]:
    if _has_fields(value):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(part)
    elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        yield len(value)
    else:
        raise _wrong(
            f"an item holds a single {type(value).__name__}, and not one for each example",
            "if each item is one example, turn data.prebatched off",
        )


def _row(value: Any, row: int) -> Any:
    if not _has_fields(value):
        return value[row]
    if isinstance(value, Mapping):
        return {name: _row(part, row) for name, part in value.items()}
    parts = [_row(part, row) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _has_fields(value: Any) -> bool:
    """A list of numbers or texts is a column. One that holds tensors is a batch's fields."""
    if isinstance(value, tuple) and value and all(isinstance(part, list) for part in value):
        return True
    if isinstance(value, list | tuple):
        return any(isinstance(part, Tensor | np.ndarray | Mapping) for part in value)
    return isinstance(value, Mapping)


def _wrong(problem: str, hint: str) -> SettingError:
    return SettingError(("data", "prebatched"), problem, hint)
