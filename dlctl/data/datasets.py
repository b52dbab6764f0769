"""This module builds the user's data sets, and collates their examples into batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from dlctl.data.sources.cached import CachedDataset, CachedStream
from dlctl.data.sources.exported import ExportedDataset
from dlctl.data.sources.prebatched import UnbatchedDataset, UnbatchedStream
from dlctl.data.sources.shards import ShardDataset
from dlctl.errors import KeyPath, SettingError
from dlctl.model.factories import build, build_function, parameter_names, resolve
from dlctl.model.seeding import derive_seed, seed_everything
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.data import ShardFiles, TextFiles
from dlctl.spec.run.factory import Factory

Split = Literal["train", "eval"]


class DataSource:
    """This is a data set, map-style or a stream, together with its collate function."""

    def __init__(self, dataset: Any, collate: Callable[..., Any] | None, is_per_rank: bool) -> None:
        self.dataset = dataset
        self.is_per_rank = is_per_rank
        """True if the factory took `rank`, so the data set holds only this worker's examples."""
        self._collate = collate
        self.user_dataset = dataset.items if isinstance(dataset, UnbatchedStream) else dataset
        """What the factory returned. It is None if `data.storage` keeps the examples instead."""
        self.declared_length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.declared_length = len(dataset) or None

    @property
    def is_map_style(self) -> bool:
        return is_map_style_dataset(self.dataset)

    @property
    def is_tensor_dataset(self) -> bool:
        """True if a batch takes only one index operation per tensor, so prefetch gains nothing."""
        return type(self.dataset) is TensorDataset and self._collate is None

    def collate(self, items: list[Any]) -> Any:
        return (self._collate or default_collate)(items)

    def batch(self, indices: Sequence[int], seed: int) -> Any:
        """Load and collate these examples of a map-style data set, with this random seed."""
        if self.is_tensor_dataset:
            rows = torch.tensor(indices)
            return [each.index_select(0, rows.to(each.device)) for each in self.dataset.tensors]
        seed_everything(seed)
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(fetch_many(list(indices)))
        items = [self.dataset[index] for index in indices]
        if isinstance(self.dataset, UnbatchedDataset | CachedDataset):
            # The random numbers that these used depend on what they had cached, so seed again.
            seed_everything(derive_seed(seed, "collate"))
        return self.collate(items)

    def peek(self, count: int) -> list[Any]:
        """Return the first examples. A stream still yields them when it is read afterwards."""
        if self.is_map_style:
            return [self.dataset[index] for index in range(min(count, len(self.dataset)))]
        stream = self.dataset
        while isinstance(stream, UnbatchedStream | CachedStream):
            stream = stream.items
        if isinstance(stream, _RestartableIterator):
            stream.is_peeked_at = True
        return list(itertools.islice(self.dataset, count))


class _RestartableIterator(IterableDataset[Any]):
    """This makes a generator readable many times, by calling its factory again for each pass.

    The items of a peek are kept for the next pass.
    """

    def __init__(self, items: Iterator[Any], make: Callable[[], Iterator[Any]]) -> None:
        self.is_peeked_at = False
        self._items: Iterator[Any] | None = items
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        items, self._items = self._items or self._make(), None
        if self.is_peeked_at:
            self.is_peeked_at = False
            items, self._items = itertools.tee(items)
        return items


def build_data_source(
    config: RunConfig,
    split: Split,
    rank: int = 0,
    world_size: int = 1,
    exported: Path | None = None,
) -> DataSource:
    """Build the data set of `data.train` or `data.eval`.

    `exported` is the folder with the shards that the launcher exported, on a host that has them.
    """
    key, source, is_per_rank = ("data", split), getattr(config.data, split), False
    dataset: Any
    if exported:
        dataset = ExportedDataset(exported / split)
    elif isinstance(source, TextFiles):
        from dlctl.hf.dataset import TextDataset

        dataset = TextDataset(config, split)
    elif isinstance(source, ShardFiles):
        by_name: object = config.step or config.data.collate or config.pretrained
        by_name = by_name or isinstance(config.example, dict)
        dataset = ShardDataset(source, key, named=bool(by_name))
    else:
        seed_everything(config.training.seed)  # A random split must be the same on every host.
        dataset = _build_dataset(source, key, rank, world_size)
        is_per_rank = "rank" in parameter_names(resolve(source, key)) and "rank" not in source.args
        if config.data.prebatched:
            dataset = UnbatchedStream(dataset, is_map_style_dataset(dataset))
    function = config.data.collate
    collate = build_function(function, ("data", "collate")) if function else None
    if config.pretrained and not collate:
        from dlctl.hf.collate import PaddingCollator

        collate = PaddingCollator(config)
    return DataSource(dataset, collate, is_per_rank)


def _build_dataset(factory: Factory, key: KeyPath, rank: int, world_size: int) -> Any:
    make = functools.partial(build, factory, key, rank=rank, world_size=world_size)
    dataset = make()
    if isinstance(dataset, DataLoader):
        raise SettingError(
            key,
            f"{factory.factory} returned a DataLoader",
            "return its Dataset; training.batch_size and data.collate make the batches",
            "for a sampler, return a data set that draws its own examples in set_epoch(epoch)",
        )
    if isinstance(dataset, str | Mapping) or not (
        is_map_style_dataset(dataset) or isinstance(dataset, Iterable)
    ):
        raise SettingError(
            key,
            f"{factory.factory} returned {type(dataset).__name__}, not a data set",
            "return a torch Dataset, or anything with __len__ and __getitem__",
        )
    return _RestartableIterator(dataset, make) if isinstance(dataset, Iterator) else dataset


def is_map_style_dataset(dataset: Any) -> bool:
    """Return whether examples are read by index. Any other data set is a stream."""
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return sized and not isinstance(dataset, IterableDataset)
