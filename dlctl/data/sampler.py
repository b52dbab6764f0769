"""This module decides which examples each worker gets.

The answer depends only on the seed, the epoch and the position in the epoch, so a run that is
resumed or resized still uses every example once.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dlctl.model.seeding import derive_seed

Span = Sequence[int]
"""A half-open range `(start, end)` of positions in an epoch's order."""


@dataclass(frozen=True)
class BatchLayout:
    """This describes how the examples of one step are divided into the workers' batches."""

    # The order of these fields is frozen, because checkpoints store them as a list.
    workers: int
    batch_size: int
    accumulate: int = 1
    weights: Sequence[float] | None = None
    """The relative size of each worker's part of a full step. None means equal parts."""

    @property
    def step_size(self) -> int:
        """The number of examples in a full step, over all workers (the global batch size)."""
        return self.workers * self.batch_size * self.accumulate

    def steps_in(self, examples: int, drop_last: bool) -> int:
        """Count the steps in an epoch of this many examples."""
        return examples // self.step_size if drop_last else math.ceil(examples / self.step_size)

    def worker_steps_in(self, examples: int, drop_last: bool) -> int:
        """Count an epoch's steps once for every worker that has a batch in them."""

        def busy_workers(size: int) -> int:
            return sum(any(self.batch_slices(size, rank)) for rank in range(self.workers))

        full, rest = divmod(examples, self.step_size)
        return full * busy_workers(self.step_size) + (0 if drop_last else busy_workers(rest))

    def batch_slices(self, examples: int, rank: int) -> Iterator[slice]:
        """Return a worker's batches, as slices of a step that has this many examples.

        A short step is cut into as few batches as possible, of even size, so some workers may get
        none. BatchNorm then sees a batch of one example only where a single process would too.
        """
        if self.weights and examples == self.step_size:
            start, end = (
                round(examples * sum(self.weights[:before]) / sum(self.weights))
                for before in (rank, rank + 1)
            )
            return iter(self._even_batches(start, end))
        return iter(self._even_batches(0, examples)[rank :: self.workers])

    def _even_batches(self, start: int, end: int) -> list[slice]:
        size = end - start
        count = math.ceil(size / self.batch_size)
        return [
            slice(start + number * size // count, start + (number + 1) * size // count)
            for number in range(count)
        ]


def epoch_order(
    examples: int,
    seed: int,
    epoch: int,
    *,
    group_sizes: Sequence[int] | None = None,
    fixed_partition: BatchLayout | None = None,
) -> Tensor:
    """Return the indices of an epoch's examples in shuffled order.

    `group_sizes` are the lengths of groups of consecutive examples that must stay together.
    With `fixed_partition`, each worker of that layout gets the same examples in every epoch.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    if fixed_partition:
        first_epoch = epoch_order(examples, seed, 0, group_sizes=group_sizes)
        shuffle = _shuffle_steps if group_sizes else _shuffle_within_workers
        return first_epoch[shuffle(examples, fixed_partition, generator)]
    if group_sizes is None:
        return torch.randperm(examples, generator=generator)
    group_positions = torch.randperm(len(group_sizes), generator=generator)
    sizes = torch.tensor(group_sizes, dtype=torch.int64)
    return group_positions.repeat_interleave(sizes).argsort(stable=True)


def add_spans(spans: list[Span], more: Iterable[Span]) -> None:
    """Insert spans into a sorted list, merging any that touch or overlap."""
    for start, end in more:
        first = bisect.bisect_left(spans, start, key=lambda span: span[1])
        last = bisect.bisect_right(spans, end, key=lambda span: span[0])
        if first < last:
            start, end = min(start, spans[first][0]), max(end, spans[last - 1][1])
        spans[first:last] = [(start, end)]


def positions_outside(spans: Sequence[Span], start: int, end: int) -> Sequence[int]:
    """Return the positions in `range(start, end)` that are in none of the sorted spans."""
    first = bisect.bisect_right(spans, start, key=lambda span: span[1])
    overlapping = spans[first : bisect.bisect_left(spans, end, key=lambda span: span[0])]
    if not overlapping:
        return range(start, end)
    return [at for at in range(start, end) if not any(a <= at < b for a, b in overlapping)]


def _shuffle_within_workers(
    examples: int, layout: BatchLayout, generator: torch.Generator
) -> Tensor:
    """Return a permutation that moves each example only among the positions of its worker."""
    full, rest = divmod(examples, layout.step_size)
    ranks = torch.cat([_ranks(layout, layout.step_size).repeat(full), _ranks(layout, rest)])
    shuffled = torch.randperm(examples, generator=generator)
    permutation = torch.empty_like(shuffled)
    permutation[ranks.argsort(stable=True)] = shuffled[ranks[shuffled].argsort(stable=True)]
    return permutation


def _shuffle_steps(examples: int, layout: BatchLayout, generator: torch.Generator) -> Tensor:
    """Return a permutation that reorders the full steps, and changes nothing within a step."""
    permutation, full = torch.arange(examples), examples // layout.step_size
    steps = permutation[: full * layout.step_size].view(full, layout.step_size)
    steps.copy_(steps[torch.randperm(full, generator=generator)])
    return permutation


def _ranks(layout: BatchLayout, examples: int) -> Tensor:
    """Return the rank that gets each position in a step of this many examples."""
    ranks = torch.empty(examples, dtype=torch.int64)
    for rank in range(layout.workers):
        for part in layout.batch_slices(examples, rank):
            ranks[part] = rank
    return ranks
