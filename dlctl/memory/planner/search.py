"""`cache.default: auto`: the cache modes that fit the budget with the least added work."""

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
"""Bytes over the budget; zero or less for a trace that fits."""


@dataclass
class TracedPlan:
    """Cache settings with the trace that was made of them."""

    cache: CacheSettings
    trace: Trace

    @property
    def added_flops(self) -> int:
        again = (each for each in self.trace.operators if each.phase == RECOMPUTE)
        return sum(flops(each.kernel) for each in again if each.kernel)

    @property
    def cost(self) -> int:
        return self.added_flops + FLOPS_PER_MOVED_BYTE * self.trace.bytes_of("offloaded")


class Planner:
    def __init__(
        self, model: nn.Module, trace: Callable[..., Trace], kept: TracedPlan, device: str
    ) -> None:
        """`kept` has the user's own modes, which every plan keeps. `trace` takes settings."""
        self._model, self._trace, self._kept, self._device = model, trace, kept, device
        self._attempts = {_key(kept.cache): kept}
        self._survey: CandidateFinder | None = None
        self._options: list[Candidate] = []
        self.failure: str | None = None

    def cheapest(self, excess: Excess) -> TracedPlan | None:
        """Every plan that is returned has been traced, and found to fit."""
        if excess(self._kept.trace) <= 0:
            return self._kept
        with self._noting_failure():
            self._take_survey()
            self._search(excess, self._options)
            without_host = [each for each in self._options if each.mode is CacheMode.NONE]
            if not self._fitting(excess) and len(without_host) < len(self._options):
                self._search(excess, without_host)  # it may be host RAM that is short
        if not self._fitting(excess):
            with self._noting_failure():
                # Layers that are called many times are beyond the survey.
                self._attempt(self._kept.cache.model_copy(update={"default": "none"}))
        return min(self._fitting(excess), key=lambda each: each.cost, default=None)

    def closest(self, excess: Excess) -> TracedPlan:
        """Of the plans tried so far, the one that needs least."""
        return min(self._attempts.values(), key=lambda each: (excess(each.trace), each.cost))

    def describe(self, attempt: TracedPlan) -> CachePlan:
        operators = self._kept.trace.operators
        work = sum(flops(each.kernel) for each in operators if each.kernel)
        added = attempt.added_flops - self._kept.added_flops
        new = {k: v for k, v in attempt.cache.layers.items() if k not in self._kept.cache.layers}
        units = [u for k, v in new.items() if v == "none" for u in matching_units(self._model, k)]
        deeds = []
        if attempt.cache.default == "none":
            deeds.append("recomputes every block")
        elif units:
            deeds.append(f"recomputes {pluralize(sum(len(u.layers()) for u in units), 'layer')}")
        if deeds:
            deeds.append(f"{added / max(work, 1):.1%} more work")
        if "host" in new.values():
            deeds.append(f"moves {format_size(attempt.trace.bytes_of('offloaded'))} to host RAM")
        summary = ", ".join(deeds) or "nothing more needs to be recomputed"
        return CachePlan(cache=attempt.cache, summary=summary, added_flops=added, step_flops=work)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A plan that the model cannot run must not cost the verdict on the step as it is."""
        try:
            yield
        except DlctlError as error:
            self.failure = self.failure or error.message

    def _take_survey(self) -> None:
        if self._survey is None:
            self._survey = CandidateFinder(self._trace(self._kept.cache, survey=True))
            with temporary_cache_settings(self._model, self._kept.cache):
                units = [unit for unit, _ in cached_units(self._model)]
            fixed = {layer for unit in units for _, layer in unit.layers()}
            self._options = self._survey.options(self._model, fixed, self._device == "cuda")

    def _fitting(self, excess: Excess) -> list[TracedPlan]:
        return [each for each in self._attempts.values() if excess(each.trace) <= 0]

    def _search(self, excess: Excess, options: list[Candidate]) -> None:
        """The survey is not exact, so its target moves until the traces meet the budget."""
        assert self._survey is not None
        peak = int(self._survey.held.max())
        lowest = _lowest_target(options, peak)
        good, bad = None, float(peak)
        target = peak - excess(self._kept.trace)
        excesses: dict[str, float] = {}
        for tried in range(_MOST_TRIES):
            target = max(target, lowest)
            chosen = cheapest_choice(options, peak, target) or []
            cache = self._settings(chosen)
            if _key(cache) not in excesses:
                excesses[_key(cache)] = excess(self._attempt(cache).trace)
                self._forget_all_but_the_best(excess)
            over = excesses[_key(cache)]
            if over <= 0:
                good = target
            elif target <= lowest:
                return
            else:
                bad = target
            traced = len(excesses) * len(self._kept.trace.operators)
            if good is None:
                target -= max(over, _CLOSE_ENOUGH * peak) * 2**tried
            elif bad - good <= _CLOSE_ENOUGH * peak or traced > _MOST_REFINING_OPERATORS:
                return
            else:
                stride = max(-over, 0.01 * peak * 2**tried) if over <= 0 else peak
                target = min(good + stride, (good + bad) / 2)

    def _forget_all_but_the_best(self, excess: Excess) -> None:
        """A trace of a very large model takes tens of MiB."""
        cheapest = sorted(self._fitting(excess), key=lambda each: each.cost)[:1]
        best = [self._kept, *(cheapest or [self.closest(excess)])]
        self._attempts = {_key(each.cache): each for each in best}

    def _attempt(self, cache: CacheSettings) -> TracedPlan:
        if _key(cache) not in self._attempts:
            self._attempts[_key(cache)] = TracedPlan(cache, self._trace(cache))
        return self._attempts[_key(cache)]

    def _settings(self, chosen: Sequence[Candidate]) -> CacheSettings:
        layers = dict(_as_patterns(self._model, chosen))
        return CacheSettings.model_validate({"layers": self._kept.cache.layers | layers})


class _Frontier(NamedTuple):
    """Partial plans, none of which frees less than another for more work."""

    freed: Any
    cost: Any
    last: Any
    """For each, its newest link in the chain of choices."""


def cheapest_choice(
    options: Sequence[Candidate], peak: int, target: float
) -> list[Candidate] | None:
    """Options that do not overlap, bring `peak` down to `target`, and cost least.

    Choices last longer the earlier they are, so a plan holds if, at each of its options, those
    before it have freed enough for the times that this one does not cover.
    """
    wanted = peak - target
    grain = max(wanted / _FRONTIER_POINTS, 1)
    frontier = _Frontier(np.zeros(1), np.zeros(1), np.array([-1]))
    ends, frontiers = [-1], [frontier]
    links: list[tuple[Candidate, int]] = []
    for option in sorted(options, key=lambda each: each.order.stop):
        before = frontiers[bisect.bisect_right(ends, option.order.start) - 1]
        allowed = before.freed >= option.peak_outside - target
        if not allowed.any():
            continue
        freed = np.minimum(
            np.append(frontier.freed, before.freed[allowed] + option.freed_bytes), wanted
        )
        cost = np.append(frontier.cost, before.cost[allowed] + option.cost)
        last = np.append(frontier.last, before.last[allowed])
        level = np.where(freed >= wanted, np.inf, np.ceil(freed / grain))
        ranked = np.lexsort((-freed, cost))
        reached = np.maximum.accumulate(level[ranked])
        best = ranked[np.append(True, level[ranked][1:] > reached[:-1])]
        for index in best[best >= len(frontier.last)].tolist():
            links.append((option, int(last[index])))
            last[index] = len(links) - 1
        frontier = _Frontier(freed[best], cost[best], last[best])
        ends.append(option.order.stop)
        frontiers.append(frontier)
    if frontier.freed[-1] < wanted:
        return None
    chosen, link = [], int(frontier.last[-1])
    while link >= 0:
        option, link = links[link]
        chosen.append(option)
    return chosen[::-1]


def _lowest_target(options: Sequence[Candidate], peak: int) -> float:
    ordered = sorted(options, key=lambda each: each.order.stop)
    ends = [option.order.stop for option in ordered]
    earlier = [bisect.bisect_right(ends, option.order.start) for option in ordered]
    low, high = 0.0, float(peak)
    while high - low > peak / 4000:
        middle, most = (low + high) / 2, [0]
        for option, count in zip(ordered, earlier, strict=True):
            allowed = most[count] >= option.peak_outside - middle
            most.append(max(most[-1], most[count] + option.freed_bytes if allowed else 0))
        low, high = (low, middle) if peak - most[-1] <= middle else (middle, high)
    while high < peak and cheapest_choice(options, peak, high) is None:
        high += peak / _FRONTIER_POINTS  # that search rounds, and may miss the very lowest
    return high


def _as_patterns(model: nn.Module, chosen: Sequence[Candidate]) -> Iterator[tuple[str, str]]:
    """Neighbours share a pattern like `blocks.3-9.mlp`, where that means just the same."""

    def family(option: Candidate) -> tuple[str, str, str]:
        numbered = _NUMBERED.fullmatch(option.name)
        before, after = (numbered[1] or "", numbered[3] or "") if numbered else (option.name, "")
        return before, after, option.mode.value

    families = defaultdict(list)
    for option in chosen:
        families[family(option)].append(option.name)
    for (before, after, mode), names in families.items():
        numbers = [name.removeprefix(before).removesuffix(after) for name in names]
        for _, run in groupby(enumerate(numbers), lambda pair: int(pair[1] or 0) - pair[0]):
            own = [number for _, number in run]
            plain = [before + number + after for number in own]
            shorter = [f"{before}{part}{after}" for part in ("*", f"{own[0]}-{own[-1]}") if own[1:]]
            same = [p for p in shorter if [u.name for u in matching_units(model, p)] == plain]
            yield from ((pattern, mode) for pattern in same[:1] or plain)


def _key(cache: CacheSettings) -> str:
    return cache.model_dump_json()
