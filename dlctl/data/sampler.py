"""Which examples each worker gets: a function of the seed, the epoch and the position alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dlctl.model.seeding import derive_seed


@dataclass(frozen=True)
class BatchLayout:
    """How one step's examples are dealt to the workers."""

    workers: int
    batch_size: int
    accumulate: int = 1
    weights: Sequence[float] | None = None
    """Each worker's part of a full step, where they are not alike."""

    @property
    def step_size(self) -> int:
        return self.workers * self.batch_size * self.accumulate

    def steps_in(self, examples: int, drop_last: bool) -> int:
        return examples // self.step_size if drop_last else math.ceil(examples / self.step_size)

    def worker_steps_in(self, examples: int, drop_last: bool) -> int:
        """As steps_in, but counting each worker that has a part in a step."""

        def busy(size: int) -> int:
            return sum(any(self.batch_slices(size, rank)) for rank in range(self.workers))

        full, rest = divmod(examples, self.step_size)
        return full * busy(self.step_size) + (0 if drop_last else busy(rest))

    def batch_slices(self, examples: int, rank: int) -> Iterator[slice]:
        """This worker's batches, as slices of a step that has this many examples.

        A short step is cut into as few batches as possible, of even size, so that BatchNorm meets
        no lone example that one process would not have met. Some workers may get none.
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
    runs: Sequence[int] | None = None,
    kept_shares: BatchLayout | None = None,
) -> Tensor:
    """A shuffled order.

    `runs` are the lengths of stretches that stay together. Dealt by `kept_shares`, the order gives
    each worker the same examples in every epoch.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    if kept_shares:
        first = epoch_order(examples, seed, 0, runs=runs)
        shuffle = _whole_steps if runs else _within_shares
        return first[shuffle(examples, kept_shares, generator)]
    if runs is None:
        return torch.randperm(examples, generator=generator)
    places = torch.randperm(len(runs), generator=generator)
    return places.repeat_interleave(torch.tensor(runs, dtype=torch.int64)).argsort(stable=True)


def _within_shares(examples: int, layout: BatchLayout, generator: torch.Generator) -> Tensor:
    full, rest = divmod(examples, layout.step_size)
    owners = torch.cat([_owners(layout, layout.step_size).repeat(full), _owners(layout, rest)])
    shuffled = torch.randperm(examples, generator=generator)
    moves = torch.empty_like(shuffled)
    moves[owners.argsort(stable=True)] = shuffled[owners[shuffled].argsort(stable=True)]
    return moves


def _whole_steps(examples: int, layout: BatchLayout, generator: torch.Generator) -> Tensor:
    moves, full = torch.arange(examples), examples // layout.step_size
    steps = moves[: full * layout.step_size].view(full, layout.step_size)
    steps.copy_(steps[torch.randperm(full, generator=generator)])
    return moves


def _owners(layout: BatchLayout, examples: int) -> Tensor:
    owners = torch.empty(examples, dtype=torch.int64)
    for rank in range(layout.workers):
        for part in layout.batch_slices(examples, rank):
            owners[part] = rank
    return owners
