"""Everything that a cache plan could choose, with what each choice frees and costs.

All of it is read from one survey of the step. A choice frees memory from the end of its forward
pass until the backward pass comes back to it, so earlier layers' choices last longer.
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

# A GPU does about this much arithmetic while a byte crosses PCIe and comes back.
FLOPS_PER_MOVED_BYTE = 2000
_MOST_CUTS = 110


@dataclass(frozen=True)
class Candidate:
    name: str
    mode: CacheMode
    order: range
    layers: int
    cost: int
    freed_bytes: int
    peak_outside: int
    """The most that is held, with no choice made, at the times when this one frees nothing."""


class CandidateFinder:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        phases = [operator.phase for operator in trace.operators]
        last_backward = len(phases) - 1 - phases[::-1].index(BACKWARD)
        # With accumulation only the last batch matters: it is like the others, with gradients.
        self._turn = max(i for i in range(last_backward) if phases[i] == FORWARD) + 1
        earlier = [i for i in range(self._turn) if phases[i] != FORWARD]
        self._start = earlier[-1] + 1 if earlier else 0

        lives = {block: replace(block) for block in trace.device_blocks}
        self._savers: dict[Block, list[int]] = defaultdict(list)
        for position, saved in enumerate(trace.saves):
            if saved.block in lives:
                released = len(phases) if saved.released is None else saved.released
                lives[saved.block].died = max(lives[saved.block].died, released)
                self._savers[saved.block].append(position)
        self.held = trace.curve(lives.values()) + [trace.scratch(i) for i in range(len(phases))]
        self.held[: self._start] = 0
        self._before = np.maximum.accumulate(self.held)
        self._after = np.maximum.accumulate(self.held[::-1])[::-1]
        work = [flops(each.kernel) if each.kernel else 0 for each in trace.operators]
        self._work = np.cumsum([0, *work], dtype=np.float64)
        never = len(phases)
        self._needed = np.array([never if s.needed is None else s.needed for s in trace.saves])

        passing = [
            b for b in lives if self._start <= b.born < self._turn and b.died <= self._turn + 1
        ]
        savers = [self._savers.get(block, [-1]) for block in passing]
        columns = [(b.size, b.born, b.last_read) for b in passing]
        self._size, self._born, self._read = np.array(columns, dtype=np.int64).reshape(-1, 3).T
        self._first_saver = np.array([min(each) for each in savers], dtype=np.int64)
        self._last_saver = np.array([max(each) for each in savers], dtype=np.int64)

    @property
    def step_flops(self) -> int:
        return int(self._work[-1] - self._work[self._start])

    def options(self, model: nn.Module, fixed: set[nn.Module], host: bool) -> list[Candidate]:
        """A layer is left alone if it, or anything in it or around it, is `fixed`."""
        modules = dict(model.named_modules())
        settled = {inner for module in fixed for inner in module.modules()}
        free = {name for name, module in modules.items() if settled.isdisjoint(module.modules())}
        visits = [each for each in self._trace.visits if each.operators.start >= self._start]
        calls = Counter(visit.name for visit in visits)
        inside = defaultdict(list)
        for visit in visits:
            inside[id(visit.parent)].append(visit)
        found: list[Candidate] = []
        for visit in visits:
            if calls[visit.name] > 1:
                continue
            runs = [(visit.name, [visit])] if visit.name and visit.name in free else []
            if is_sequential(modules[visit.name]):
                runs += _segments(visit.name, modules[visit.name], inside[id(visit)], free)
            for name, run in runs:
                found += self._options_for(name, run, host)
        return [option for option in found if option.freed_bytes > 0]

    def _options_for(self, name: str, run: Sequence[ModuleCall], host: bool) -> Iterator[Candidate]:
        first, last = run[0], run[-1]
        start, stop = first.operators.start, last.operators.stop
        saves = range(first.saves.start, last.saves.stop)
        if not saves or stop == start:
            return
        needed = min(int(self._needed[saves.start : saves.stop].min()), len(self.held) - 1)
        outside = int(max(self._before[max(start - 1, 0)], self._after[needed]))
        order = range(first.order.start, last.order.stop)
        only_here = (self._first_saver >= saves.start) & (self._last_saver < saves.stop)
        if host:
            moved = int(self._size[only_here].sum())
            yield Candidate(
                name, CacheMode.HOST, order, 1, moved * FLOPS_PER_MOVED_BYTE, moved, outside
            )

        # Its inputs stay, even those that autograd had no use for.
        is_input = (self._born < start) & (self._read >= start) & (self._read < stop)
        added = int(self._size[is_input & (self._last_saver < saves.start)].sum())
        freed = int(self._size[only_here & (self._born >= start)].sum()) - added
        passing = int(self.held[start:stop].max() - self.held[min(stop, len(self.held) - 1)])
        outside = max(outside, int(self.held[needed]) + passing) + added
        # Recomputing stops once the last saved tensor is there.
        cost = int(self._work[self._trace.saves[saves[-1]].at] - self._work[start]) + 1
        yield Candidate(name, CacheMode.NONE, order, len(run), cost, freed, outside)


def _segments(
    name: str, sequential: nn.Module, visits: list[ModuleCall], free: set[str]
) -> Iterator[tuple[str, list[ModuleCall]]]:
    keys = [key for key, _ in children("", sequential)]
    if len(keys) != len(visits):
        return
    cuts = [*range(0, len(keys), -(-len(keys) // _MOST_CUTS)), len(keys)]
    for position, start in enumerate(cuts):
        for stop in cuts[position + 1 :]:
            run = visits[start:stop]
            if not all(visit.name in free for visit in run):
                break
            if len(run) > 1:
                yield f"{name}.{keys[start]}-{keys[stop - 1]}".lstrip("."), run
