"""Sends compressed deltas between hosts in the background, while training goes on.

Quantized numbers cannot be summed by an all-reduce. So each host sends its message to every other
host, and all of them decode and sum the messages in the same order. Messages travel from RAM over
gloo even in a run on GPUs, as a second NCCL operation beside FSDP2's could deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from dlctl.distributed.process_groups import split_default_group
from dlctl.model.rows import local_part
from dlctl.spec.run.strategy import Compression
from dlctl.training.runtime.task import PEER_TIMEOUT, TaskRuntime
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.strategies.averaging import quantization
from dlctl.training.strategies.averaging.reduce import HierarchicalReducer
from dlctl.training.strategies.averaging.rounds import RoundSummary

_TAG = 1  # Other messages between two workers have the tag 0.


@dataclass
class Exchange:
    """One message from each sender: a summary of its steps, and the deltas of some tensors."""

    summary: RoundSummary
    """This worker's own summary."""
    layout: dict[str, tuple[slice, Compression]]
    messages: Tensor
    own: int
    """The number of the message that this worker's host has sent."""
    transfers: list[dist.Work]

    @property
    def rows(self) -> Tensor:
        """The senders' summaries, as a table."""
        return self.messages[:, : self.summary.to_row().nbytes].view(torch.float64)

    def mean_and_own(
        self, name: str, like: Tensor, weights: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted mean of a tensor's deltas, and the delta that this host has sent."""
        place, compression = self.layout[name]
        own = quantization.decode(self.messages[self.own, place], compression, like)
        mean = torch.zeros_like(own)
        for sender, (message, weight) in enumerate(zip(self.messages, weights, strict=True)):
            is_own = sender == self.own
            delta = own if is_own else quantization.decode(message[place], compression, like)
            mean.add_(delta, alpha=weight / sum(weights))
        return mean, own


class Exchanger:
    """Starts and finishes this worker's exchanges. Creating one is a collective.

    The workers of a host count as one sender. Under sharding, each of them sends its own rows.
    Otherwise they first average among themselves, and the first one sends for all. If there is only
    one host, or `aggregation_depth` is 1, each unsharded worker is a sender.
    """

    def __init__(self, runtime: TaskRuntime, shards: ShardGroups | None) -> None:
        hosts, rank = [peer.host for peer in runtime.peers], runtime.rank
        by_host = defaultdict(list)
        for each, host in enumerate(hosts):
            by_host[host].append(each)
        senders = list(by_host.values())
        if shards:
            senders = shards.replicas
        elif len(senders) == 1 or runtime.config.strategy.aggregation_depth == 1:
            senders = [[each] for each in range(len(hosts))]
        [self._own] = [number for number, ranks in enumerate(senders) if rank in ranks]
        self._rank, self._ranks_here = rank, senders[self._own]
        self._peers = [ranks[shards.shard if shards else 0] for ranks in senders]
        self._group_here = shards.within_replica if shards else None
        self._reducer: HierarchicalReducer | None = None
        if not shards and len(senders) < len(hosts):
            self._group_here = split_default_group(senders, PEER_TIMEOUT)
            self._reducer = HierarchicalReducer(hosts, 1, runtime.device, senders)

    @property
    def has_peers(self) -> bool:
        return len(self._peers) > 1

    def combine_on_host(self, summary: RoundSummary) -> RoundSummary:
        """Return the summary of this worker's whole sender. This is a collective on the host."""
        return summary.combine(summary.gather(self._group_here)) if self._group_here else summary

    @torch.no_grad()
    def mean_on_host(
        self, tensors: Mapping[str, Tensor], weight: float, host_weight: float
    ) -> dict[str, Tensor]:
        """Return the means of these tensors over the host, or nothing if that needs no averaging.

        This is a collective on the host.
        """
        if not self._reducer or len(self._ranks_here) == 1 or not host_weight:
            return {}

        def write_local_term(name: str, term: Tensor) -> None:
            if weight:
                term.copy_(tensors[name]).mul_(weight / host_weight)
            else:
                term.zero_()

        return dict(self._reducer.sum_many(tensors, write_local_term))

    def start(
        self,
        summary: RoundSummary,
        host_summary: RoundSummary,
        parts: Mapping[str, tuple[Tensor, Compression]],
        delta_of: Callable[[str], Tensor],
    ) -> Exchange:
        """Begin to send deltas. `parts` has a tensor that is like each, and its compression."""
        row, layout = host_summary.to_row(), {}
        end = row.nbytes + -row.nbytes % 16
        for name, (like, compression) in parts.items():
            start, end = end, end + quantization.encoded_size(local_part(like), compression)
            layout[name] = slice(start, end), compression
        messages = torch.zeros(len(self._peers), end, dtype=torch.uint8)
        exchange = Exchange(summary, layout, messages, self._own, [])
        if self._rank not in self._peers:
            return exchange
        own = messages[self._own]
        own[: row.nbytes] = row.view(torch.uint8)
        for name, (place, compression) in layout.items():
            quantization.encode(delta_of(name), compression, own[place])
        for peer, message in zip(self._peers, messages, strict=True):
            if peer != self._rank:
                started = dist.irecv(message, peer, tag=_TAG), dist.isend(own, peer, tag=_TAG)
                exchange.transfers += filter(None, started)
        return exchange

    def finish(self, exchange: Exchange) -> None:
        """Wait until all messages are here. This is a collective."""
        for transfer in exchange.transfers:
            transfer.wait()
        if self._reducer and len(self._ranks_here) > 1:
            dist.broadcast(exchange.messages, self._ranks_here[0], self._group_here)
