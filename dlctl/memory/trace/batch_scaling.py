"""This module compares traces at two batch sizes, to find how memory grows with the batch."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import replace
from typing import Any

from dlctl.memory.messages import MEMORY_TYPES
from dlctl.memory.trace.step_trace import Block, OutputBytes, SavedTensor, Trace


def extrapolate(smaller: Trace, larger: Trace, batch_size: int) -> Trace:
    """Predict the trace at `batch_size` linearly, from traces at two smaller batch sizes."""
    more, ratio = batch_size - larger.batch_size, batch_size / larger.batch_size
    growth = bytes_per_example(larger, smaller)
    blocks = {b: replace(b, size=b.size + round(max(growth[b], 0) * more)) for b in larger.blocks}
    operators = [copy.copy(operator) for operator in larger.operators]
    aligned = same_operators(smaller, larger)
    for index, operator in enumerate(operators):
        workspace = larger.workspace(index)
        slope = workspace / larger.batch_size
        if aligned:
            slope = (workspace - smaller.workspace(index)) / (
                larger.batch_size - smaller.batch_size
            )
        operator.workspace = workspace + round(max(slope, 0) * more)
    saves = [
        SavedTensor(blocks.get(s.block, s.block), s.at, s.needed, s.released) for s in larger.saves
    ]
    calls = [copy.copy(call) for call in larger.calls]
    for call in calls:
        call.output_bytes = round(call.output_bytes * ratio)
    extra = round(larger.first_step_extra * ratio)
    outputs = OutputBytes(*(round(size * ratio) for size in larger.outputs))
    return Trace(batch_size, operators, list(blocks.values()), calls, saves, extra, outputs)


def bytes_per_example(trace: Trace, other: Trace | None) -> dict[Block, float]:
    """Return each block's growth per example, from its counterpart in the `other` trace."""
    counterparts = _by_origin(other) if other else {}
    found = {}
    for origin, block in _by_origin(trace).items():
        if other and origin in counterparts:
            growth = counterparts[origin].size - block.size
            found[block] = growth / (other.batch_size - trace.batch_size)
        elif block.role in MEMORY_TYPES or (block.allocated_at < 0 and block.role != "batch"):
            found[block] = 0
        else:
            updating = (
                block.allocated_at >= 0 and trace.operators[block.allocated_at].phase == "update"
            )
            found[block] = 0 if updating else block.size / trace.batch_size
    return found


def same_operators(one: Trace, other: Trace) -> bool:
    return [each.name for each in one.operators] == [each.name for each in other.operators]


def _by_origin(trace: Trace) -> dict[Any, Block]:
    """Key blocks so that they match even if one trace has an extra operator, as at size 1."""
    counts: Counter[Any] = Counter()
    keyed = {}
    for block in sorted(trace.blocks, key=lambda each: each.serial):
        operator = (
            trace.operators[block.allocated_at]
            if 0 <= block.allocated_at < len(trace.operators)
            else None
        )
        origin = (block.layer, (operator.phase, operator.name) if operator else block.role)
        counts[origin] += 1
        keyed[origin, counts[origin]] = block
    return keyed
