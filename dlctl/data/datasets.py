"""Builds the user's data sets, and collates their examples into batches."""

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
from dlctl.spec.run.data import ShardFiles
from dlctl.spec.run.factory import Factory

Split = Literal["train", "eval"]


class DataSource:
    """A data set with its collate function."""

    def __init__(self, dataset: Any, collate: Callable[..., Any] | None, own_share: bool) -> None:
        self.dataset = dataset
        self.is_per_rank = own_share
        """The factory took `rank`, so the data set holds this worker's examples only."""
        self._collate = collate
        self.user_dataset = dataset.items if isinstance(dataset, UnbatchedStream) else dataset
        """What the factory returned, while it is still being read. `data.storage` clears it."""
        self.declared_length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.declared_length = len(dataset) or None

    @property
    def is_map_style(self) -> bool:
        return is_map_style_dataset(self.dataset)

    @property
    def is_tensor_dataset(self) -> bool:
        """Its batches are one indexing away, so there is nothing to load ahead."""
        return type(self.dataset) is TensorDataset and self._collate is None

    def collate(self, items: list[Any]) -> Any:
        return (self._collate or default_collate)(items)

    def batch(self, indices: Sequence[int], seed: int) -> Any:
        if self.is_tensor_dataset:
            rows = torch.tensor(indices)
            return [each.index_select(0, rows.to(each.device)) for each in self.dataset.tensors]
        seed_everything(seed)
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(fetch_many(list(indices)))
        items = [self.dataset[index] for index in indices]
        if isinstance(self.dataset, UnbatchedDataset | CachedDataset):
            # What these drew depends on what they had kept.
            seed_everything(derive_seed(seed, "collate"))
        return self.collate(items)

    def peek(self, count: int) -> list[Any]:
        """Some examples to learn shapes from. A stream still gives them afterwards."""
        if self.is_map_style:
            return [self.dataset[index] for index in range(min(count, len(self.dataset)))]
        stream = self.dataset
        while isinstance(stream, UnbatchedStream | CachedStream):
            stream = stream.items
        if isinstance(stream, _OneShot):
            stream.is_peeked_at = True
        return list(itertools.islice(self.dataset, count))


class _OneShot(IterableDataset[Any]):
    """A generator cannot start again: each pass gets a new one, and a peek's items are kept."""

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
    which: Split,
    rank: int = 0,
    world_size: int = 1,
    exported: Path | None = None,
) -> DataSource:
    """`exported` is the folder that the launcher's shards are in, on a host that has them."""
    key, source, own_share = ("data", which), getattr(config.data, which), False
    dataset: Any
    if exported:
        dataset = ExportedDataset(exported / which)
    elif isinstance(source, ShardFiles):
        by_name = config.step or config.data.collate or isinstance(config.example, dict)
        dataset = ShardDataset(source, key, named=bool(by_name))
    else:
        seed_everything(config.training.seed)  # so that a random split is the same on every host
        dataset = _build_dataset(source, key, rank, world_size)
        own_share = "rank" in parameter_names(resolve(source, key)) and "rank" not in source.args
        if config.data.prebatched:
            dataset = UnbatchedStream(dataset, is_map_style_dataset(dataset))
    named = config.data.collate
    collate = build_function(named, ("data", "collate")) if named else None
    return DataSource(dataset, collate, own_share)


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
    return _OneShot(dataset, make) if isinstance(dataset, Iterator) else dataset


def is_map_style_dataset(dataset: Any) -> bool:
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return sized and not isinstance(dataset, IterableDataset)
