"""Splits a trace by memory type, by layer, and into fixed and per-example bytes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlctl.memory.messages import MEMORY_TYPES, ROOT_LAYER, TimelinePoint
from dlctl.memory.trace.step_trace import BACKWARD, FORWARD, RECOMPUTE, Block, Trace

_MOMENTS = 320


class Breakdown:
    """`larger` is the same step with one more example; the difference is what varies."""

    def __init__(self, trace: Trace, larger: Trace | None) -> None:
        self._trace, self._larger = trace, larger
        self._slopes = slopes(trace, larger)
        self._phase_ends = _ends_of_runs([operator.phase for operator in trace.operators])
        self._node_ends = _ends_of_runs([operator.node for operator in trace.operators])

    def per_example_bytes(self) -> int:
        at = self._trace.peak_at
        return round(
            sum(self._slopes[block] for block in self._held_at(at)) + self._scratch_slope()
        )

    def by_type(self) -> dict[str, int]:
        return _totals(self.by_layer().values())

    def by_layer(self) -> dict[str, dict[str, int]]:
        """At the peak."""
        trace, at = self._trace, self._trace.peak_at
        parts: dict[str, list[dict[str, int]]] = defaultdict(list)
        for block in self._held_at(at):
            parts[block.layer].append(self._split(block))
        parts[trace.operators[at].layer].append(self._scratch_split())
        return defaultdict(lambda: _totals([]), {name: _totals(p) for name, p in parts.items()})

    def kept_by_layer(self) -> Counter[str]:
        return kept_by_layer(self._trace)

    def timeline(self) -> list[TimelinePoint]:
        trace = self._trace
        shares: dict[str, list[Block]] = {name: [] for name in MEMORY_TYPES}
        for block in trace.device_blocks:
            for name, size in self._split(block).items():
                shares[name].append(Block(size, block.born, block.layer, block.died))
        curves = {name: trace.curve(blocks) for name, blocks in shares.items()}
        moments = []
        for span in self._slices():
            is_peak = span[0] <= trace.peak_at <= span[-1]
            at = trace.peak_at if is_peak else int(span[trace.held[span].argmax()])
            sizes = {name: int(curve[at]) for name, curve in curves.items()}
            operator = trace.operators[at]
            moments.append(
                TimelinePoint(
                    phase=operator.phase,
                    layer=operator.layer or ROOT_LAYER,
                    by_type=_totals([sizes, self._scratch_split()]) if is_peak else sizes,
                )
            )
        return moments

    def _slices(self) -> list[np.ndarray]:
        """The update gets a sixth of them at most, as its many small operators show little."""
        phases = [operator.phase for operator in self._trace.operators]
        first = phases.index("update") if "update" in phases[1:] else len(self._trace.held)
        before, update = np.split(np.arange(len(self._trace.held)), [max(1, first)])
        count = min(_MOMENTS, len(before))
        later = np.array_split(update, min(len(update), count // 5 + 1)) if len(update) else []
        return [*np.array_split(before, count), *later]

    def _held_at(self, index: int) -> list[Block]:
        return [block for block in self._trace.device_blocks if block.born <= index < block.died]

    def _split(self, block: Block) -> dict[str, int]:
        if block.role in MEMORY_TYPES:
            return {block.role: block.size}
        if block.role in ("batch", "output"):
            return {"activations": block.size}
        if block.born < 0:
            return self._fixed_and_variable("working", block.size, self._slopes[block])
        phase = self._trace.operators[block.born].phase
        if phase == BACKWARD and block.role is None and block.died > self._node_ends[block.born]:
            kind = "activation_gradients" if self._slopes[block] else "parameter_gradients"
            return {kind: block.size}
        waits = phase in (FORWARD, RECOMPUTE) and block.died > self._phase_ends[block.born]
        kind = "cached" if waits or block.role == "cached" else "working"
        return self._fixed_and_variable(kind, block.size, self._slopes[block])

    def _fixed_and_variable(self, kind: str, size: int, slope: float) -> dict[str, int]:
        variable = min(size, max(0, round(slope * self._trace.batch_size)))
        return {f"{kind}_fixed": size - variable, f"{kind}_variable": variable}

    def _scratch_split(self) -> dict[str, int]:
        scratch = self._trace.scratch(self._trace.peak_at)
        return self._fixed_and_variable("working", scratch, self._scratch_slope())

    def _scratch_slope(self) -> float:
        trace, larger, at = self._trace, self._larger, self._trace.peak_at
        if larger and trace.scratch(at) and same_operators(trace, larger):
            return max(0, larger.scratch(at) - trace.scratch(at))
        return trace.scratch(at) / trace.batch_size


def kept_by_layer(trace: Trace) -> Counter[str]:
    """What the forward pass leaves on the device when the backward pass begins."""
    phases = [operator.phase for operator in trace.operators]
    kept: Counter[str] = Counter()
    if BACKWARD in phases:
        turn = phases.index(BACKWARD)
        for block in trace.device_blocks:
            if 0 <= block.born < turn < block.died and phases[block.born] == FORWARD:
                kept[block.layer] += block.size
    return kept


def slopes(trace: Trace, other: Trace | None) -> dict[Block, float]:
    """Each block's bytes for one more example, from its counterpart at another batch size."""
    counterparts = _by_origin(other) if other else {}
    found = {}
    for origin, block in _by_origin(trace).items():
        if other and origin in counterparts:
            growth = counterparts[origin].size - block.size
            found[block] = growth / (other.batch_size - trace.batch_size)
        elif block.role in MEMORY_TYPES or (block.born < 0 and block.role != "batch"):
            found[block] = 0
        else:
            updating = block.born >= 0 and trace.operators[block.born].phase == "update"
            found[block] = 0 if updating else block.size / trace.batch_size
    return found


def same_operators(one: Trace, other: Trace) -> bool:
    return [each.name for each in one.operators] == [each.name for each in other.operators]


def _by_origin(trace: Trace) -> dict[Any, Block]:
    """Keys that still match where one trace has an operator more, as a batch of one may cause."""
    counts: Counter[Any] = Counter()
    keyed = {}
    for block in sorted(trace.blocks, key=lambda each: each.serial):
        operator = trace.operators[block.born] if 0 <= block.born < len(trace.operators) else None
        origin = (block.layer, (operator.phase, operator.name) if operator else block.role)
        counts[origin] += 1
        keyed[origin, counts[origin]] = block
    return keyed


def _ends_of_runs(values: list[Any]) -> NDArray[np.int64]:
    """For each position, where its run of equal values ends."""
    ends = np.full(len(values), len(values))
    for index in range(len(values) - 2, -1, -1):
        ends[index] = ends[index + 1] if values[index] == values[index + 1] else index + 1
    return ends


def _totals(parts: Iterable[dict[str, int]]) -> dict[str, int]:
    totals = dict.fromkeys(MEMORY_TYPES, 0)
    for part in parts:
        for name, size in part.items():
            totals[name] += size
    return totals
