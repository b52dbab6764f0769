"""This module lists the layers and segments that a plan could recompute or offload.

All candidates come from one trace that tracked autograd's saved tensors. A candidate frees memory
from the end of its forward pass until the backward pass returns to it, so an earlier layer frees
its memory for longer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from dlctl.memory.ops.flops import flops
from dlctl.memory.trace.step_trace import BACKWARD, FORWARD, Block, ModuleCall, Trace
from dlctl.model.activations.layer_selection import children, is_sequential
from dlctl.spec.run.activations import CacheMode

# A GPU does about this much arithmetic in the time that a byte crosses PCIe and comes back.
FLOPS_PER_MOVED_BYTE = 2000
_MOST_CUTS = 110


@dataclass(frozen=True)
class Candidate:
    """A layer or segment with a cache mode, and what choosing it would free and cost in FLOPs."""

    name: str
    mode: CacheMode
    order: range
    layers: int
    cost: int
    freed_bytes: int
    peak_outside: int
    """The peak, with no candidate chosen, over the times at which this candidate frees nothing."""


class CandidateFinder:
    """This class derives the candidates from a trace that was made with `track_saves`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        phases = [operator.phase for operator in trace.operators]
        last_backward = len(phases) - 1 - phases[::-1].index(BACKWARD)
        # With accumulation, only the last batch matters. It is like the others, plus gradients.
        self._forward_end = max(i for i in range(last_backward) if phases[i] == FORWARD) + 1
        earlier = [i for i in range(self._forward_end) if phases[i] != FORWARD]
        self._start = earlier[-1] + 1 if earlier else 0

        lifetimes = {block: replace(block) for block in trace.device_blocks}
        self._savers: dict[Block, list[int]] = defaultdict(list)
        for position, saved in enumerate(trace.saves):
            if saved.block in lifetimes:
                released = len(phases) if saved.released is None else saved.released
                lifetimes[saved.block].freed_at = max(lifetimes[saved.block].freed_at, released)
                self._savers[saved.block].append(position)
        self.live_bytes = trace.curve(lifetimes.values()) + [
            trace.workspace(i) for i in range(len(phases))
        ]
        self.live_bytes[: self._start] = 0
        self._before = np.maximum.accumulate(self.live_bytes)
        self._after = np.maximum.accumulate(self.live_bytes[::-1])[::-1]
        work = [flops(each.signature) if each.signature else 0 for each in trace.operators]
        self._work = np.cumsum([0, *work], dtype=np.float64)
        never = len(phases)
        self._needed = np.array([never if s.needed is None else s.needed for s in trace.saves])

        passing = [
            b
            for b in lifetimes
            if self._start <= b.allocated_at < self._forward_end
            and b.freed_at <= self._forward_end + 1
        ]
        savers = [self._savers.get(block, [-1]) for block in passing]
        columns = [(b.size, b.allocated_at, b.last_read) for b in passing]
        self._size, self._allocated_at, self._read = (
            np.array(columns, dtype=np.int64).reshape(-1, 3).T
        )
        self._first_saver = np.array([min(each) for each in savers], dtype=np.int64)
        self._last_saver = np.array([max(each) for each in savers], dtype=np.int64)

    @property
    def step_flops(self) -> int:
        return int(self._work[-1] - self._work[self._start])

    def candidates(self, model: nn.Module, fixed: set[nn.Module], host: bool) -> list[Candidate]:
        """Return the candidates. A layer that is, contains or is in a `fixed` one is left out."""
        modules = dict(model.named_modules())
        settled = {inner for module in fixed for inner in module.modules()}
        free = {name for name, module in modules.items() if settled.isdisjoint(module.modules())}
        calls = [each for each in self._trace.calls if each.operators.start >= self._start]
        call_counts = Counter(call.name for call in calls)
        inside = defaultdict(list)
        for call in calls:
            inside[id(call.parent)].append(call)
        found: list[Candidate] = []
        for call in calls:
            if call_counts[call.name] > 1:
                continue
            runs = [(call.name, [call])] if call.name and call.name in free else []
            if is_sequential(modules[call.name]):
                runs += _segments(call.name, modules[call.name], inside[id(call)], free)
            for name, run in runs:
                found += self._candidates_for(name, run, host)
        return [candidate for candidate in found if candidate.freed_bytes > 0]

    def _candidates_for(
        self, name: str, run: Sequence[ModuleCall], host: bool
    ) -> Iterator[Candidate]:
        first, last = run[0], run[-1]
        start, stop = first.operators.start, last.operators.stop
        saves = range(first.saves.start, last.saves.stop)
        if not saves or stop == start:
            return
        needed = min(int(self._needed[saves.start : saves.stop].min()), len(self.live_bytes) - 1)
        outside = int(max(self._before[max(start - 1, 0)], self._after[needed]))
        order = range(first.order.start, last.order.stop)
        only_here = (self._first_saver >= saves.start) & (self._last_saver < saves.stop)
        if host:
            moved = int(self._size[only_here].sum())
            yield Candidate(
                name, CacheMode.HOST, order, 1, moved * FLOPS_PER_MOVED_BYTE, moved, outside
            )

        # A recomputed layer keeps its inputs, even those that autograd did not save.
        is_input = (self._allocated_at < start) & (self._read >= start) & (self._read < stop)
        added = int(self._size[is_input & (self._last_saver < saves.start)].sum())
        freed = int(self._size[only_here & (self._allocated_at >= start)].sum()) - added
        passing = int(
            self.live_bytes[start:stop].max() - self.live_bytes[min(stop, len(self.live_bytes) - 1)]
        )
        outside = max(outside, int(self.live_bytes[needed]) + passing) + added
        # Recomputation stops once the last saved tensor has been rebuilt.
        cost = int(self._work[self._trace.saves[saves[-1]].at] - self._work[start]) + 1
        yield Candidate(name, CacheMode.NONE, order, len(run), cost, freed, outside)


def _segments(
    name: str, sequential: nn.Module, calls: list[ModuleCall], free: set[str]
) -> Iterator[tuple[str, list[ModuleCall]]]:
    keys = [key for key, _ in children("", sequential)]
    if len(keys) != len(calls):
        return
    cuts = [*range(0, len(keys), -(-len(keys) // _MOST_CUTS)), len(keys)]
    for position, start in enumerate(cuts):
        for stop in cuts[position + 1 :]:
            run = calls[start:stop]
            if not all(call.name in free for call in run):
                break
            if len(run) > 1:
                yield f"{name}.{keys[start]}-{keys[stop - 1]}".lstrip("."), run
