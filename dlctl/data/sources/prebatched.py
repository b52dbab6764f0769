"""This module splits the items of a prebatched data set, each a batch, into single examples."""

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
from dlctl.model.trees import iter_leaves


class UnbatchedStream(IterableDataset[Any]):
    """This streams the examples of prebatched items. It is used while their sizes are unknown."""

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
    """This is a map-style data set of the examples in prebatched items of known sizes.

    It caches the last item, so the examples of one item should be read together.
    """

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
                raise _prebatched_error(
                    f"item {number} had {self.sizes[number]} examples, and now {count_rows(item)}",
                    "keep each item's size, or return an iterable data set",
                )
            self._last = (self.epoch, number, item)
        return _row(self._last[2], index - self._starts[number])


def load_item(items: Any, number: int, seed: int, epoch: int = 0) -> Any:
    """Load one item, seeded so that it does not depend on which items were loaded before."""
    seed_everything(derive_seed(seed, "item", epoch, number))
    return items[number]


def count_rows(item: Any) -> int:
    """Return the number of examples in an item, or raise if its columns disagree."""
    lengths = {_column_length(column) for column in iter_leaves(item, _is_column)}
    if len(lengths) != 1:
        raise _prebatched_error(
            f"the parts of an item have {' and '.join(map(str, sorted(lengths))) or 'no'} rows",
            "give every tensor of an item one row for each of its examples",
        )
    return lengths.pop()


def _column_length(column: Any) -> int:
    if isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0:
        return len(column)
    raise _prebatched_error(
        f"an item holds a single {type(column).__name__}, and not one for each example",
        "if each item is one example, turn data.prebatched off",
    )


def _row(value: Any, row: int) -> Any:
    # This runs once for each example, which is too often for `map_leaves`.
    if _is_column(value):
        return value[row]
    if isinstance(value, Mapping):
        return {name: _row(part, row) for name, part in value.items()}
    parts = [_row(part, row) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _is_column(value: Any) -> bool:
    """Tell a column, such as a tensor or a list of numbers, from a container of columns."""
    if isinstance(value, tuple) and value and all(isinstance(part, list) for part in value):
        return False
    if isinstance(value, list | tuple):
        return not any(isinstance(part, Tensor | np.ndarray | Mapping) for part in value)
    return not isinstance(value, Mapping)


def _prebatched_error(problem: str, hint: str) -> SettingError:
    return SettingError(("data", "prebatched"), problem, hint)
