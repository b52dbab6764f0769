"""This module splits a trace by memory type, by layer, and into fixed and per-example bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlctl.memory.messages import MEMORY_TYPES, ROOT_LAYER, TimelinePoint
from dlctl.memory.trace.batch_scaling import bytes_per_example, same_operators
from dlctl.memory.trace.step_trace import BACKWARD, FORWARD, RECOMPUTE, Block, Trace

_TIMELINE_POINTS = 320


class Breakdown:
    """The memory of a trace, split up for the report.

    `larger` is the same step with one more example. The difference is the memory per example.
    """

    def __init__(self, trace: Trace, larger: Trace | None) -> None:
        self._trace, self._larger = trace, larger
        self._slopes = bytes_per_example(trace, larger)
        self._phase_ends = _ends_of_runs([operator.phase for operator in trace.operators])
        self._node_ends = _ends_of_runs([operator.node for operator in trace.operators])

    def per_example_bytes(self) -> int:
        at = self._trace.peak_at
        return round(
            sum(self._slopes[block] for block in self._live_at(at)) + self._workspace_slope()
        )

    def by_type(self) -> dict[str, int]:
        return _totals(self.by_layer().values())

    def by_layer(self) -> dict[str, dict[str, int]]:
        """Return each layer's bytes by memory type, at the step's peak."""
        trace, at = self._trace, self._trace.peak_at
        parts: dict[str, list[dict[str, int]]] = defaultdict(list)
        for block in self._live_at(at):
            parts[block.layer].append(self._split(block))
        parts[trace.operators[at].layer].append(self._workspace_split())
        return defaultdict(lambda: _totals([]), {name: _totals(p) for name, p in parts.items()})

    def timeline(self) -> list[TimelinePoint]:
        trace = self._trace
        shares: dict[str, list[Block]] = {name: [] for name in MEMORY_TYPES}
        for block in trace.device_blocks:
            for name, size in self._split(block).items():
                shares[name].append(Block(size, block.allocated_at, block.layer, block.freed_at))
        curves = {name: trace.curve(blocks) for name, blocks in shares.items()}
        points = []
        for span in self._slices():
            is_peak = span[0] <= trace.peak_at <= span[-1]
            at = trace.peak_at if is_peak else int(span[trace.live_bytes[span].argmax()])
            sizes = {name: int(curve[at]) for name, curve in curves.items()}
            operator = trace.operators[at]
            points.append(
                TimelinePoint(
                    phase=operator.phase,
                    layer=operator.layer or ROOT_LAYER,
                    by_type=_totals([sizes, self._workspace_split()]) if is_peak else sizes,
                )
            )
        return points

    def _slices(self) -> list[np.ndarray]:
        """Divide the step into time slices. The update's many small operators get at most 1/6."""
        phases = [operator.phase for operator in self._trace.operators]
        first = phases.index("update") if "update" in phases[1:] else len(self._trace.live_bytes)
        before, update = np.split(np.arange(len(self._trace.live_bytes)), [max(1, first)])
        count = min(_TIMELINE_POINTS, len(before))
        later = np.array_split(update, min(len(update), count // 5 + 1)) if len(update) else []
        return [*np.array_split(before, count), *later]

    def _live_at(self, index: int) -> list[Block]:
        return [
            block
            for block in self._trace.device_blocks
            if block.allocated_at <= index < block.freed_at
        ]

    def _split(self, block: Block) -> dict[str, int]:
        if block.role in MEMORY_TYPES:
            return {block.role: block.size}
        if block.role in ("batch", "output"):
            return {"activations": block.size}
        if block.allocated_at < 0:
            return self._fixed_and_variable("working", block.size, self._slopes[block])
        phase = self._trace.operators[block.allocated_at].phase
        if (
            phase == BACKWARD
            and block.role is None
            and block.freed_at > self._node_ends[block.allocated_at]
        ):
            kind = "activation_gradients" if self._slopes[block] else "parameter_gradients"
            return {kind: block.size}
        is_saved = (
            phase in (FORWARD, RECOMPUTE) and block.freed_at > self._phase_ends[block.allocated_at]
        )
        kind = "cached" if is_saved or block.role == "cached" else "working"
        return self._fixed_and_variable(kind, block.size, self._slopes[block])

    def _fixed_and_variable(self, kind: str, size: int, slope: float) -> dict[str, int]:
        variable = min(size, max(0, round(slope * self._trace.batch_size)))
        return {f"{kind}_fixed": size - variable, f"{kind}_variable": variable}

    def _workspace_split(self) -> dict[str, int]:
        workspace = self._trace.workspace(self._trace.peak_at)
        return self._fixed_and_variable("working", workspace, self._workspace_slope())

    def _workspace_slope(self) -> float:
        trace, larger, at = self._trace, self._larger, self._trace.peak_at
        if larger and trace.workspace(at) and same_operators(trace, larger):
            return max(0, larger.workspace(at) - trace.workspace(at))
        return trace.workspace(at) / trace.batch_size


def _ends_of_runs(values: list[Any]) -> NDArray[np.int64]:
    """Return, for each position, the end of the run of equal values that it is in."""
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
