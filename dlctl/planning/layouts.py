"""Chooses the sets of hosts, and the workers on each, that `dlctl plan` compares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Layout = dict[str, int]
"""The number of workers on each host."""

_MOST_KINDS_OF_HOST = 3


class HostOffer(NamedTuple):
    """What one host has for a run."""

    name: str
    gpus: Sequence[str]
    """The model name of each free GPU."""
    gpu_bytes: int
    cores: int
    listed_workers: int
    """The workers that the user's cluster has there."""

    @property
    def workers(self) -> int:
        return len(self.gpus) or self.listed_workers


def candidate_layouts(
    hosts: Sequence[HostOffer], global_batch: int, *, several_hosts: bool
) -> list[Layout]:
    """Return one host of each kind, and then the largest 2, 4, 8... hosts, and all of them.

    No layout has more workers than the global batch has examples.
    """
    ranked = sorted(hosts, key=lambda host: (-host.gpu_bytes, -len(host.gpus), -host.cores))
    kinds: dict[object, HostOffer] = {}
    for host in ranked:
        kinds.setdefault((tuple(host.gpus), host.cores), host)
    layouts = [
        {host.name: count}
        for host in list(kinds.values())[:_MOST_KINDS_OF_HOST]
        for count in _counts_on_one_host(host, global_batch)
    ]
    count = 1
    while several_hosts and count < len(ranked):
        count = min(2 * count, len(ranked))
        layout = {host.name: host.workers for host in ranked[:count]}
        layouts += [layout, _dividing(layout, global_batch)]
    distinct = {tuple(each.items()): each for each in layouts if each}
    return [each for each in distinct.values() if sum(each.values()) <= global_batch]


def _counts_on_one_host(host: HostOffer, global_batch: int) -> Iterator[int]:
    # On CPUs, two workers with half of the cores each often beat one with all of them.
    most = len(host.gpus) or max(host.listed_workers, min(2, host.cores))
    yield from (1, *_dividing({host.name: most}, global_batch).values(), most)


def _dividing(layout: Mapping[str, int], global_batch: int) -> Layout:
    """Return these hosts with the most workers, equally many on each, that divide the batch."""
    if global_batch % sum(layout.values()) == 0:
        return dict(layout)
    counts = range(min(layout.values()), 0, -1)
    count = next((n for n in counts if global_batch % (n * len(layout)) == 0), None)
    return dict.fromkeys(layout, count) if count else {}
