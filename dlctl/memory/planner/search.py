"""This module searches for the cache modes that fit the budget with the least added work."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dlctl.errors import DlctlError
from dlctl.memory.messages import CachePlan
from dlctl.memory.ops.flops import flops
from dlctl.memory.planner.candidates import FLOPS_PER_MOVED_BYTE, Candidate, CandidateFinder
from dlctl.memory.trace.step_trace import RECOMPUTE, Trace
from dlctl.model.activations.layer_selection import matching_units
from dlctl.model.activations.policy import cached_units, temporary_cache_settings
from dlctl.spec.run.activations import CacheMode, CacheSettings
from dlctl.spec.units import format_size, pluralize

_FRONTIER_POINTS = 500
_MOST_TRIES = 8
_CLOSE_ENOUGH = 0.002
# Once a plan fits, the search for a cheaper one ends after tracing this many operators.
_MOST_REFINING_OPERATORS = 30_000
_NUMBERED = re.compile(r"(.+?\.)??([0-9]+)(\..+)?")

Excess = Callable[[Trace], float]
"""Returns a trace's bytes over the budget, which are zero or less if the trace fits."""


@dataclass
class TracedPlan:
    """Cache settings, with a trace of the step under those settings."""

    cache: CacheSettings
    trace: Trace

    @property
    def added_flops(self) -> int:
        recomputed = (each for each in self.trace.operators if each.phase == RECOMPUTE)
        return sum(flops(each.signature) for each in recomputed if each.signature)

    @property
    def cost(self) -> int:
        return self.added_flops + FLOPS_PER_MOVED_BYTE * self.trace.bytes_of("offloaded")


class Planner:
    """This class makes the plan for `cache.default: auto`, at one batch size."""

    def __init__(
        self, model: nn.Module, trace: Callable[..., Trace], baseline: TracedPlan, device: str
    ) -> None:
        """Plan from `baseline`, whose modes every plan keeps. `trace` takes cache settings."""
        self._model, self._trace, self._baseline, self._device = model, trace, baseline, device
        self._plans = {_key(baseline.cache): baseline}
        self._finder: CandidateFinder | None = None
        self._candidates: list[Candidate] = []
        self.failure: str | None = None

    def cheapest(self, excess: Excess) -> TracedPlan | None:
        """Return the cheapest plan that was traced and found to fit, or None if there is none."""
        if excess(self._baseline.trace) <= 0:
            return self._baseline
        with self._recording_failure():
            self._find_candidates()
            self._search(excess, self._candidates)
            without_host = [each for each in self._candidates if each.mode is CacheMode.NONE]
            if not self._fitting(excess) and len(without_host) < len(self._candidates):
                self._search(excess, without_host)  # host RAM may be what is short
        if not self._fitting(excess):
            with self._recording_failure():
                # Layers that are called more than once are not candidates, so try all blocks.
                self._traced_plan(self._baseline.cache.model_copy(update={"default": "none"}))
        return min(self._fitting(excess), key=lambda each: each.cost, default=None)

    def closest(self, excess: Excess) -> TracedPlan:
        """Return the plan that needs the least memory, of those that were tried so far."""
        return min(self._plans.values(), key=lambda each: (excess(each.trace), each.cost))

    def describe(self, plan: TracedPlan) -> CachePlan:
        operators = self._baseline.trace.operators
        work = sum(flops(each.signature) for each in operators if each.signature)
        added = plan.added_flops - self._baseline.added_flops
        new = {k: v for k, v in plan.cache.layers.items() if k not in self._baseline.cache.layers}
        units = [u for k, v in new.items() if v == "none" for u in matching_units(self._model, k)]
        actions = []
        if plan.cache.default == "none":
            actions.append("recomputes every block")
        elif units:
            actions.append(f"recomputes {pluralize(sum(len(u.layers()) for u in units), 'layer')}")
        if actions:
            actions.append(f"{added / max(work, 1):.1%} more work")
        if "host" in new.values():
            actions.append(f"moves {format_size(plan.trace.bytes_of('offloaded'))} to host RAM")
        summary = ", ".join(actions) or "nothing more needs to be recomputed"
        return CachePlan(cache=plan.cache, summary=summary, added_flops=added, step_flops=work)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Record a plan that the model cannot run, as the run itself still needs its verdict."""
        try:
            yield
        except DlctlError as error:
            self.failure = self.failure or error.message

    def _find_candidates(self) -> None:
        if self._finder is None:
            self._finder = CandidateFinder(self._trace(self._baseline.cache, track_saves=True))
            with temporary_cache_settings(self._model, self._baseline.cache):
                units = [unit for unit, _ in cached_units(self._model)]
            fixed = {layer for unit in units for _, layer in unit.layers()}
            self._candidates = self._finder.candidates(self._model, fixed, self._device == "cuda")

    def _fitting(self, excess: Excess) -> list[TracedPlan]:
        return [each for each in self._plans.values() if excess(each.trace) <= 0]

    def _search(self, excess: Excess, candidates: list[Candidate]) -> None:
        """Adjust the target peak until a trace fits, as the candidates' sizes are not exact."""
        assert self._finder is not None
        peak = int(self._finder.live_bytes.max())
        lowest = _lowest_target(candidates, peak)
        good, bad = None, float(peak)
        target = peak - excess(self._baseline.trace)
        excesses: dict[str, float] = {}
        for tried in range(_MOST_TRIES):
            target = max(target, lowest)
            chosen = cheapest_choice(candidates, peak, target) or []
            cache = self._settings(chosen)
            if _key(cache) not in excesses:
                excesses[_key(cache)] = excess(self._traced_plan(cache).trace)
                self._forget_all_but_the_best(excess)
            over = excesses[_key(cache)]
            if over <= 0:
                good = target
            elif target <= lowest:
                return
            else:
                bad = target
            traced = len(excesses) * len(self._baseline.trace.operators)
            if good is None:
                target -= max(over, _CLOSE_ENOUGH * peak) * 2**tried
            elif bad - good <= _CLOSE_ENOUGH * peak or traced > _MOST_REFINING_OPERATORS:
                return
            else:
                stride = max(-over, 0.01 * peak * 2**tried) if over <= 0 else peak
                target = min(good + stride, (good + bad) / 2)

    def _forget_all_but_the_best(self, excess: Excess) -> None:
        """Drop the other plans, as a trace of a very large model takes tens of MiB."""
        cheapest = sorted(self._fitting(excess), key=lambda each: each.cost)[:1]
        best = [self._baseline, *(cheapest or [self.closest(excess)])]
        self._plans = {_key(each.cache): each for each in best}

    def _traced_plan(self, cache: CacheSettings) -> TracedPlan:
        if _key(cache) not in self._plans:
            self._plans[_key(cache)] = TracedPlan(cache, self._trace(cache))
        return self._plans[_key(cache)]

    def _settings(self, chosen: Sequence[Candidate]) -> CacheSettings:
        layers = dict(_as_patterns(self._model, chosen))
        return CacheSettings.model_validate({"layers": self._baseline.cache.layers | layers})


class _Frontier(NamedTuple):
    """The Pareto frontier of partial plans: none frees less than another and costs more."""

    freed: Any
    cost: Any
    last: Any
    """For each partial plan, the index of its newest link in the chain of chosen candidates."""


def cheapest_choice(
    candidates: Sequence[Candidate], peak: int, target: float
) -> list[Candidate] | None:
    """Return the cheapest candidates that do not overlap and bring `peak` down to `target`.

    An earlier candidate frees its memory for longer. So a plan works if, for each of its
    candidates, the earlier ones free enough for the times that this candidate does not cover.
    """
    wanted = peak - target
    grain = max(wanted / _FRONTIER_POINTS, 1)
    frontier = _Frontier(np.zeros(1), np.zeros(1), np.array([-1]))
    ends, frontiers = [-1], [frontier]
    links: list[tuple[Candidate, int]] = []
    for candidate in sorted(candidates, key=lambda each: each.order.stop):
        before = frontiers[bisect.bisect_right(ends, candidate.order.start) - 1]
        allowed = before.freed >= candidate.peak_outside - target
        if not allowed.any():
            continue
        freed = np.minimum(
            np.append(frontier.freed, before.freed[allowed] + candidate.freed_bytes), wanted
        )
        cost = np.append(frontier.cost, before.cost[allowed] + candidate.cost)
        last = np.append(frontier.last, before.last[allowed])
        level = np.where(freed >= wanted, np.inf, np.ceil(freed / grain))
        ranked = np.lexsort((-freed, cost))
        reached = np.maximum.accumulate(level[ranked])
        best = ranked[np.append(True, level[ranked][1:] > reached[:-1])]
        for index in best[best >= len(frontier.last)].tolist():
            links.append((candidate, int(last[index])))
            last[index] = len(links) - 1
        frontier = _Frontier(freed[best], cost[best], last[best])
        ends.append(candidate.order.stop)
        frontiers.append(frontier)
    if frontier.freed[-1] < wanted:
        return None
    chosen, link = [], int(frontier.last[-1])
    while link >= 0:
        candidate, link = links[link]
        chosen.append(candidate)
    return chosen[::-1]


def _lowest_target(candidates: Sequence[Candidate], peak: int) -> float:
    ordered = sorted(candidates, key=lambda each: each.order.stop)
    ends = [candidate.order.stop for candidate in ordered]
    earlier = [bisect.bisect_right(ends, candidate.order.start) for candidate in ordered]
    low, high = 0.0, float(peak)
    while high - low > peak / 4000:
        middle, most = (low + high) / 2, [0]
        for candidate, count in zip(ordered, earlier, strict=True):
            allowed = most[count] >= candidate.peak_outside - middle
            most.append(max(most[-1], most[count] + candidate.freed_bytes if allowed else 0))
        low, high = (low, middle) if peak - most[-1] <= middle else (middle, high)
    while high < peak and cheapest_choice(candidates, peak, high) is None:
        high += peak / _FRONTIER_POINTS  # that search rounds, and may miss the very lowest
    return high


def _as_patterns(model: nn.Module, chosen: Sequence[Candidate]) -> Iterator[tuple[str, str]]:
    """Name neighbouring layers by one pattern, like `blocks.3-9.mlp`, if it matches only them."""

    def family(candidate: Candidate) -> tuple[str, str, str]:
        numbered = _NUMBERED.fullmatch(candidate.name)
        before, after = (numbered[1] or "", numbered[3] or "") if numbered else (candidate.name, "")
        return before, after, candidate.mode.value

    families = defaultdict(list)
    for candidate in chosen:
        families[family(candidate)].append(candidate.name)
    for (before, after, mode), names in families.items():
        numbers = [name.removeprefix(before).removesuffix(after) for name in names]
        for _, run in groupby(enumerate(numbers), lambda pair: int(pair[1] or 0) - pair[0]):
            run_numbers = [number for _, number in run]
            plain = [before + number + after for number in run_numbers]
            shorter = [
                f"{before}{part}{after}"
                for part in ("*", f"{run_numbers[0]}-{run_numbers[-1]}")
                if run_numbers[1:]
            ]
            same = [p for p in shorter if [u.name for u in matching_units(model, p)] == plain]
            yield from ((pattern, mode) for pattern in same[:1] or plain)


def _key(cache: CacheSettings) -> str:
    return cache.model_dump_json()
