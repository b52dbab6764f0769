"""One worker's batches, step by step, from an indexed data set or a stream."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dlctl.data import prefetch
from dlctl.data.datasets import DataSource
from dlctl.data.sampler import BatchLayout, epoch_order
from dlctl.data.sources.prebatched import UnbatchedDataset
from dlctl.model.batches import pin_batch
from dlctl.model.engine import Batch
from dlctl.model.seeding import derive_seed, seed_everything, track_rng_usage
from dlctl.spec.run.data import DataSettings
from dlctl.training.progress import Span, outside

_SEEDED_ITEMS = 16


class StepBatches(NamedTuple):
    """A worker's part of one step."""

    batches: list[Batch]
    spans: list[Span]
    """Where its batches are in the epoch's order."""
    end: int
    """Where the whole step ends there."""
    padding: Sequence[Batch] = ()
    """Repeats of the step's first batch, so that every worker runs as many forward passes."""

    @property
    def with_padding(self) -> list[Batch]:
        return [*self.batches, *self.padding]

    def pin_memory(self) -> StepBatches:
        def pin(batches: Sequence[Batch]) -> list[Batch]:
            return [batch._replace(data=pin_batch(batch.data)) for batch in batches]

        return self._replace(batches=pin(self.batches), padding=pin(self.padding))


class _Job(NamedTuple):
    epoch: int
    parts: Sequence[tuple[Span, list[Any]]]
    """Each batch's span, with its indices or its items."""
    end: int
    padding: Sequence[tuple[Span, list[Any]]] = ()


class BatchLoader:
    """Every worker walks the same order and keeps its deal, unless the data is its own share.

    Own shares count as one order too, in which each step has a batch's room for every worker.
    `pad` gives padding to a worker with fewer batches than its peers. `pin` pins the batches.
    """

    def __init__(
        self,
        examples: DataSource,
        layout: BatchLayout,
        rank: int,
        seed: int,
        settings: DataSettings,
        *,
        pad: bool = False,
        pin: bool = False,
    ) -> None:
        self._pad, self._pin = pad and layout.workers > 1, pin
        self.layout = layout
        self.source = examples
        self._rank, self._seed, self._settings = rank, seed, settings
        self._draws = False
        self._last_batch: Batch | None = None

    @property
    def length(self) -> int | None:
        """The examples of all workers, where that is known before they are read."""
        known = self.source.is_map_style and not self.source.is_per_rank
        return len(self.source.dataset) if known else None

    @property
    def expected_length(self) -> int | None:
        """This is `length`, or else a stream's own `__len__`, which only schedules rely on."""
        if self.source.is_map_style or self.source.is_per_rank:
            return self.length
        return self.source.declared_length

    def end_of_epoch(self, position: int = 0) -> float:
        """Where the last step ends, if steps go on from this position; infinite if unknown."""
        if (length := self.length) is None:
            return math.inf
        return length - self._settings.drop_last * ((length - position) % self.layout.step_size)

    def steps(
        self,
        epoch: int,
        position: int = 0,
        *,
        used: Sequence[Span] = (),
        numbers: Iterator[int] | None = None,
        dealt_by: BatchLayout | None = None,
    ) -> Generator[StepBatches, None, None]:
        """The steps from this position on, less the examples that are `used`.

        `numbers` picks among the steps, counted from 0, where the data set lets any be skipped.
        `dealt_by` is the layout that the epoch began with, if that was another.
        """
        if hasattr(self.source.user_dataset, "set_epoch"):
            seed_everything(self._stream_seed(epoch, -1))  # it may draw the epoch's examples
            self.source.user_dataset.set_epoch(epoch)
        if self.source.is_map_style:
            order = self._order(epoch, dealt_by or self.layout)
            groups = self._index_groups(order, position, numbers or itertools.count())
        else:
            groups = self._item_groups(epoch, position)
        jobs = self._jobs(epoch, position, groups, used)
        with contextlib.closing(self._loaded(jobs)) as works:
            for work in works:
                if work.batches and self.source.is_per_rank:
                    self._last_batch = work.batches[0]
                yield work

    def _loaded(self, jobs: Iterator[_Job]) -> Generator[StepBatches, None, None]:
        settings, pin = self._settings, self._pin
        ahead = math.ceil(settings.prefetch / self.layout.accumulate)
        if not settings.loaders:
            loaded = map(self._load, jobs)
            yield from self._loaded_here(
                map(StepBatches.pin_memory, loaded) if pin else loaded, ahead
            )
        elif self.source.is_map_style:
            yield from prefetch.in_processes(jobs, self._load, settings.loaders, ahead, pin)
        else:
            yield from prefetch.in_one_process(map(self._load, jobs), ahead, pin)

    def first_examples(self, count: int) -> list[Any]:
        """The same on every worker. They are still trained on."""
        seed_everything(self._stream_seed(0, 0))
        return self.source.peek(count)

    def first_batch(self) -> Batch | None:
        """For any worker to learn shapes from."""
        items = self.first_examples(min(self.layout.batch_size, _SEEDED_ITEMS))
        return Batch(self.source.collate(items), len(items)) if items else None

    def padding_step(self) -> Sequence[Batch]:
        """Return the padding for a step after this worker's own share has ended."""
        if not (self._pad and self.source.is_per_rank):
            return ()
        batch = self._last_batch = self._last_batch or self.first_batch()
        return [batch._replace(examples=0)] * self.layout.accumulate if batch else ()

    def _loaded_here(self, loaded: Iterator[StepBatches], ahead: int) -> Iterator[StepBatches]:
        """A thread would share the global generators with the model, so a batch is tried first."""
        while True:
            trying = ahead and not self._draws and not self.source.is_tensor_dataset
            with track_rng_usage() if trying else contextlib.nullcontext() as draws:
                work = prefetch.take(loaded)
            if work is None:
                return
            self._draws |= bool(draws and draws.was_used)
            if trying and work.batches and not self._draws:
                with contextlib.closing(prefetch.in_thread(loaded, ahead)) as rest:
                    yield work
                    yield from rest
                return
            yield work

    def _load(self, job: _Job) -> StepBatches:
        batches = [self._batch(job.epoch, span, items) for span, items in job.parts]
        padding = [self._batch(job.epoch, *part)._replace(examples=0) for part in job.padding]
        return StepBatches(batches, [span for span, _ in job.parts], job.end, padding)

    def _batch(self, epoch: int, span: Span, items: list[Any]) -> Batch:
        examples, seed = self.source, derive_seed(self._seed, "load", epoch, span[0])
        if not examples.is_map_style:
            seed_everything(seed)
        data = examples.batch(items, seed) if examples.is_map_style else examples.collate(items)
        return Batch(data, len(items), derive_seed(self._seed, "step", epoch, span[0]))

    def _jobs(
        self, epoch: int, position: int, groups: Iterator[tuple[int, Any]], used: Sequence[Span]
    ) -> Iterator[_Job]:
        layout, rank, offset = self.layout, self._rank, 0
        if self.source.is_per_rank:
            layout, rank, offset = self._own_layout, 0, self._rank * self._own_layout.step_size
        for number, group in groups:
            if self._settings.drop_last and len(group) < layout.step_size:
                return
            start, parts = position + number * self.layout.step_size + offset, []
            for part in layout.batch_slices(len(group), rank):
                span = (start + part.start, start + part.stop)
                if items := [group[at - start] for at in outside(used, *span)]:
                    parts.append((span, items))
            size = self.layout.step_size if self.source.is_per_rank else len(group)
            padding = []
            if missing := self._missing_batches(len(group), len(parts)):
                first = next(layout.batch_slices(len(group), 0))
                padding = [((start, start + first.stop), group[first])] * missing
            yield _Job(epoch, parts, start - offset + size, padding)

    def _missing_batches(self, examples: int, own: int) -> int:
        """Count the forward passes that the busiest worker runs beyond this one's."""
        layout = self.layout
        if not self._pad:
            return 0
        if self.source.is_per_rank:
            return layout.accumulate - own
        if examples == layout.step_size:  # equal, or unequal on purpose under `weighted`
            return 0
        return len(list(layout.batch_slices(examples, 0))) - own

    @property
    def _own_layout(self) -> BatchLayout:
        """How this worker walks through what it has."""
        if self.source.is_per_rank:
            return BatchLayout(1, self.layout.batch_size, self.layout.accumulate)
        return self.layout

    def _own_position(self, position: int) -> int:
        return position // self.layout.workers if self.source.is_per_rank else position

    def _order(self, epoch: int, dealt_by: BatchLayout) -> torch.Tensor:
        dataset, own = self.source.dataset, self.source.is_per_rank
        if isinstance(dataset, UnbatchedDataset):
            dataset.epoch = epoch
        if not self._settings.shuffle:
            return torch.arange(len(dataset))
        return epoch_order(
            len(dataset),
            derive_seed(self._seed, "share", self._rank) if own else self._seed,
            epoch,
            runs=dataset.sizes if isinstance(dataset, UnbatchedDataset) else None,
            kept_shares=None if own or self._settings.repartition == "always" else dealt_by,
        )

    def _index_groups(
        self, order: torch.Tensor, position: int, numbers: Iterator[int]
    ) -> Iterator[tuple[int, list[int]]]:
        size = self._own_layout.step_size
        for number in numbers:
            start = self._own_position(position) + number * size
            if start >= len(order):
                return
            yield number, order[start : start + size].tolist()

    def _item_groups(self, epoch: int, position: int) -> Iterator[tuple[int, list[Any]]]:
        items = itertools.islice(self._items(epoch), self._own_position(position), None)
        size = self._own_layout.step_size
        return enumerate(iter(lambda: list(itertools.islice(items, size)), []))

    def _items(self, epoch: int) -> Iterator[Any]:
        """A stream that shuffles itself must do so alike on every worker, however many they are."""
        seed_everything(self._stream_seed(epoch, 0))
        stream = iter(self.source.dataset)
        for number in itertools.count(1):
            yield from (items := list(itertools.islice(stream, _SEEDED_ITEMS)))
            if len(items) < _SEEDED_ITEMS:
                return
            seed_everything(self._stream_seed(epoch, number))

    def _stream_seed(self, epoch: int, number: int) -> int:
        share = self._rank if self.source.is_per_rank else None
        return derive_seed(self._seed, "stream", share, epoch, number)
