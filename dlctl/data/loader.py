"""This module yields one worker's batches, step by step, from a map-style data set or a stream."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dlctl.data import prefetch
from dlctl.data.datasets import DataSource
from dlctl.data.sampler import BatchLayout, Span, epoch_order, positions_outside
from dlctl.data.sources.prebatched import UnbatchedDataset
from dlctl.model.batches import pin_batch
from dlctl.model.engine import Batch
from dlctl.model.seeding import derive_seed, seed_everything, track_rng_usage
from dlctl.spec.run.data import DataSettings

_STREAM_ITEMS_PER_SEED = 16


class StepBatches(NamedTuple):
    """This holds one worker's batches for one step."""

    batches: list[Batch]
    spans: list[Span]
    """The positions of the batches in the epoch's order."""
    end: int
    """The position in that order where the step ends, counting all workers."""
    padding: Sequence[Batch] = ()
    """Repeats of the step's first batch, so that all workers run equally many forward passes."""

    @property
    def with_padding(self) -> list[Batch]:
        return [*self.batches, *self.padding]

    def pin_memory(self) -> StepBatches:
        def pin(batches: Sequence[Batch]) -> list[Batch]:
            return [batch._replace(data=pin_batch(batch.data)) for batch in batches]

        return self._replace(batches=pin(self.batches), padding=pin(self.padding))


class _StepRequest(NamedTuple):
    """This says what to load for one step. Loading it gives a StepBatches."""

    epoch: int
    batches: Sequence[tuple[Span, list[Any]]]
    """The span of each batch, with its indices or, for a stream, its examples."""
    end: int
    padding: Sequence[tuple[Span, list[Any]]] = ()


class BatchLoader:
    """This loads the batches of one worker, as a DataLoader with a DistributedSampler would.

    All workers go through the same order of examples, and each keeps its slices of every step.
    A per-rank data set is read in full by its one worker. Positions still count as if there were
    one order, in which each step reserves the same room for every worker.

    With `pad`, a worker that has fewer batches than its peers gets padding batches.
    With `pin`, batches are put in page-locked memory.
    """

    def __init__(
        self,
        source: DataSource,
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
        self.source = source
        self._rank, self._seed, self._settings = rank, seed, settings
        self._loading_uses_rng = False
        self._last_batch: Batch | None = None

    @property
    def length(self) -> int | None:
        """The number of examples of all workers together, if that is known before reading them."""
        is_known = self.source.is_map_style and not self.source.is_per_rank
        return len(self.source.dataset) if is_known else None

    @property
    def expected_length(self) -> int | None:
        """This is `length`, or else a stream's `__len__`, which only schedules rely on."""
        if self.source.is_map_style or self.source.is_per_rank:
            return self.length
        return self.source.declared_length

    def end_of_epoch(self, position: int = 0) -> float:
        """Return where the last step ends if steps go on from `position`; infinity if unknown."""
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
        initial_layout: BatchLayout | None = None,
    ) -> Generator[StepBatches, None, None]:
        """Yield the epoch's steps from `position` on, leaving out the `used` examples.

        `numbers` selects steps, counted from 0 at `position`. A stream ignores it.
        `initial_layout` is the layout that the epoch began with, if the run was resized since.
        """
        if hasattr(self.source.user_dataset, "set_epoch"):
            seed_everything(self._stream_seed(epoch, -1))  # set_epoch may sample at random.
            self.source.user_dataset.set_epoch(epoch)
        if self.source.is_map_style:
            order = self._order(epoch, initial_layout or self.layout)
            groups = self._indices_by_step(order, position, numbers or itertools.count())
        else:
            groups = self._stream_items_by_step(epoch, position)
        requests = self._requests(epoch, position, groups, used)
        with contextlib.closing(self._prefetch(requests)) as steps:
            for step in steps:
                if step.batches and self.source.is_per_rank:
                    self._last_batch = step.batches[0]
                yield step

    def first_examples(self, count: int) -> list[Any]:
        """Return the first examples, seeded alike on every worker. They are still trained on."""
        seed_everything(self._stream_seed(0, 0))
        return self.source.peek(count)

    def first_batch(self) -> Batch | None:
        """Return a small batch from which any worker can learn the shapes."""
        items = self.first_examples(min(self.layout.batch_size, _STREAM_ITEMS_PER_SEED))
        return Batch(self.source.collate(items), len(items)) if items else None

    def padding_step(self) -> Sequence[Batch]:
        """Return the padding for a step after this worker's per-rank data set has run out."""
        if not (self._pad and self.source.is_per_rank):
            return ()
        batch = self._last_batch = self._last_batch or self.first_batch()
        return [batch._replace(examples=0)] * self.layout.accumulate if batch else ()

    def _prefetch(self, requests: Iterator[_StepRequest]) -> Generator[StepBatches, None, None]:
        settings, pin = self._settings, self._pin
        ahead = math.ceil(settings.prefetch / self.layout.accumulate)
        if not settings.loaders:
            steps = map(self._load_step, requests)
            steps = map(StepBatches.pin_memory, steps) if pin else steps
            yield from self._prefetch_in_this_process(steps, ahead)
        elif self.source.is_map_style:
            yield from prefetch.in_processes(
                requests, self._load_step, settings.loaders, ahead, pin
            )
        else:
            yield from prefetch.in_one_process(map(self._load_step, requests), ahead, pin)

    def _prefetch_in_this_process(
        self, steps: Iterator[StepBatches], ahead: int
    ) -> Iterator[StepBatches]:
        """Load in a thread, once a first batch has shown that loading uses no random numbers.

        A thread that did use them would share the global generators with the model.
        """
        while True:
            is_trial = ahead and not self._loading_uses_rng and not self.source.is_tensor_dataset
            with track_rng_usage() if is_trial else contextlib.nullcontext() as rng_usage:
                step = prefetch.load_next(steps)
            if step is None:
                return
            self._loading_uses_rng |= bool(rng_usage and rng_usage.was_used)
            if is_trial and step.batches and not self._loading_uses_rng:
                with contextlib.closing(prefetch.in_thread(steps, ahead)) as rest:
                    yield step
                    yield from rest
                return
            yield step

    def _load_step(self, request: _StepRequest) -> StepBatches:
        epoch = request.epoch
        batches = [self._load_batch(epoch, *batch) for batch in request.batches]
        padding = [self._load_batch(epoch, *each)._replace(examples=0) for each in request.padding]
        return StepBatches(batches, [span for span, _ in request.batches], request.end, padding)

    def _load_batch(self, epoch: int, span: Span, items: list[Any]) -> Batch:
        seed = derive_seed(self._seed, "load", epoch, span[0])
        if self.source.is_map_style:
            data = self.source.batch(items, seed)
        else:
            seed_everything(seed)
            data = self.source.collate(items)
        return Batch(data, len(items), derive_seed(self._seed, "step", epoch, span[0]))

    def _requests(
        self, epoch: int, position: int, groups: Iterator[tuple[int, Any]], used: Sequence[Span]
    ) -> Iterator[_StepRequest]:
        """Pick this worker's batches out of each step's group of indices or examples."""
        layout, rank, offset = self.layout, self._rank, 0
        if self.source.is_per_rank:
            layout, rank, offset = self._local_layout, 0, self._rank * self._local_layout.step_size
        for number, group in groups:
            if self._settings.drop_last and len(group) < layout.step_size:
                return
            start, batches = position + number * self.layout.step_size + offset, []
            for part in layout.batch_slices(len(group), rank):
                span = (start + part.start, start + part.stop)
                if items := [group[at - start] for at in positions_outside(used, *span)]:
                    batches.append((span, items))
            size = self.layout.step_size if self.source.is_per_rank else len(group)
            padding = []
            if missing := self._missing_batches(len(group), len(batches)):
                first = next(layout.batch_slices(len(group), 0))
                padding = [((start, start + first.stop), group[first])] * missing
            yield _StepRequest(epoch, batches, start - offset + size, padding)

    def _missing_batches(self, examples: int, local_batches: int) -> int:
        """Count how many more forward passes the busiest worker runs than this one."""
        layout = self.layout
        if not self._pad:
            return 0
        if self.source.is_per_rank:
            return layout.accumulate - local_batches
        if examples == layout.step_size:  # Only `partition: weighted` divides this unequally.
            return 0
        return len(list(layout.batch_slices(examples, 0))) - local_batches

    @property
    def _local_layout(self) -> BatchLayout:
        """The layout of this worker's data set. A per-rank data set has only one reader."""
        if self.source.is_per_rank:
            return BatchLayout(1, self.layout.batch_size, self.layout.accumulate)
        return self.layout

    def _local_position(self, position: int) -> int:
        return position // self.layout.workers if self.source.is_per_rank else position

    def _order(self, epoch: int, layout: BatchLayout) -> torch.Tensor:
        dataset, is_per_rank = self.source.dataset, self.source.is_per_rank
        if isinstance(dataset, UnbatchedDataset):
            dataset.epoch = epoch
        if not self._settings.shuffle:
            return torch.arange(len(dataset))
        is_fixed = not is_per_rank and self._settings.repartition != "always"
        return epoch_order(
            len(dataset),
            derive_seed(self._seed, "share", self._rank) if is_per_rank else self._seed,
            epoch,
            group_sizes=dataset.sizes if isinstance(dataset, UnbatchedDataset) else None,
            fixed_partition=layout if is_fixed else None,
        )

    def _indices_by_step(
        self, order: torch.Tensor, position: int, numbers: Iterator[int]
    ) -> Iterator[tuple[int, list[int]]]:
        size = self._local_layout.step_size
        for number in numbers:
            start = self._local_position(position) + number * size
            if start >= len(order):
                return
            yield number, order[start : start + size].tolist()

    def _stream_items_by_step(self, epoch: int, position: int) -> Iterator[tuple[int, list[Any]]]:
        items = itertools.islice(self._stream_items(epoch), self._local_position(position), None)
        size = self._local_layout.step_size
        return enumerate(iter(lambda: list(itertools.islice(items, size)), []))

    def _stream_items(self, epoch: int) -> Iterator[Any]:
        """Read the stream, and reseed at fixed intervals.

        A stream that shuffles itself then has the same order for any number of workers.
        """
        seed_everything(self._stream_seed(epoch, 0))
        stream = iter(self.source.dataset)
        for number in itertools.count(1):
            yield from (items := list(itertools.islice(stream, _STREAM_ITEMS_PER_SEED)))
            if len(items) < _STREAM_ITEMS_PER_SEED:
                return
            seed_everything(self._stream_seed(epoch, number))

    def _stream_seed(self, epoch: int, number: int) -> int:
        rank = self._rank if self.source.is_per_rank else None
        return derive_seed(self._seed, "stream", rank, epoch, number)
