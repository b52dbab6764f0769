"""This module prepares the parts of a memory report that the terminal and the page both show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from dlctl.memory.messages import MEMORY_TYPES, ROOT_LAYER, LayerMemory
from dlctl.memory.report import MemoryReport, TaskMemory
from dlctl.spec.units import format_size, pluralize

_NOTABLE_SHARE = 0.02
CACHE_LEGEND = (
    "Cache: device keeps activations, host offloads them, and none recomputes them "
    "(activation checkpointing, also called gradient checkpointing)."
)
_PART_NAMES = {
    "context": "CUDA context",
    "nccl": "NCCL buffers",
    "interpreter": "Python and libraries",
    "batches": "waiting batches",
    "gradient_buckets": "DDP's gradient buckets",
    "metric_outputs": "outputs kept for metrics",
    "updater_state": "optimizer (updater) state",
}


@dataclass(eq=False)
class LayerRow:
    """This table row is a layer with all its children, or `count` identical layers in a row."""

    name: str
    type: str
    depth: int
    parameters: int
    by_type: dict[str, int]
    kept_bytes: int
    cache_mode: str
    cache_note: str | None
    count: int = 1
    children: list[LayerRow] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return sum(self.by_type.values())


def verdict(report: MemoryReport) -> str:
    """Say in one line whether the run fits, and describe its tightest task."""
    headline = {True: "Fits", False: "Does not fit", None: "No budget"}[report.fits]
    return f"{headline}: {report.tightest.describe()}"


def facts(report: MemoryReport) -> Iterator[tuple[str, str]]:
    """Yield the report's headline figures, each as a label and a text."""
    subject = f"{report.mode} on {report.device}, batch {report.batch_size:,}"
    yield "Step", subject
    trainable = f"{report.trainable_parameters:,} trainable"
    yield "Model", f"{pluralize(report.parameters, 'parameter')}, {trainable}"
    split = ""
    if report.fixed_bytes is not None and report.per_example_bytes is not None:
        fixed, each = format_size(report.fixed_bytes), format_size(report.per_example_bytes)
        split = f" = {fixed} + {each} per example"
    yield "Tensor peak", format_size(report.peak_bytes) + split
    if (measured := report.measured_peak_bytes) is not None:
        error = (report.peak_bytes - measured) / max(measured, 1)
        yield "Measured", f"{format_size(measured)} in real steps; the prediction is {error:+.2%}"
    if report.evaluation_peak_bytes is not None:
        peak = format_size(report.evaluation_peak_bytes)
        yield "Evaluation", f"a tensor peak of {peak}, at batch {report.evaluation_batch_size:,}"
    requirement = report.tightest.requirements[0]
    yield (
        "Phases",
        ", ".join(f"{name} {format_size(size)}" for name, size in requirement.phases.items()),
    )
    listed = " + ".join(
        f"{label(name)} {format_size(size)}" for name, size in requirement.parts.items()
    )
    yield "Required", f"{format_size(report.required_bytes)} = {listed}"
    if report.reclaimable_bytes:
        cached = format_size(report.reclaimable_bytes)
        yield "Reclaimable", f"{cached} more that the allocator caches, and frees on a full GPU"
    yield "Headroom", f"{format_size(report.headroom_bytes)} for the estimate's uncertainty"
    if report.max_batch_size is not None:
        largest = f"{report.max_batch_size:,}" if report.max_batch_size else "none fits"
        close = report.fits and report.max_batch_size < report.batch_size
        yield "Largest batch", largest + (", with the headroom left free" if close else "")
    if report.sharding:
        yield "Sharding", report.sharding.summary
    if report.plan:
        yield "Cache plan", report.plan.summary


def label(name: str) -> str:
    """Return the words that users see for a type or part of memory."""
    return _PART_NAMES.get(name, name.replace("_", " "))


def task_groups(report: MemoryReport) -> list[tuple[str, TaskMemory]]:
    """Return the task table's rows. Adjacent tasks with equal host, needs and budgets share one."""

    def group_key(task: TaskMemory) -> Any:
        return task.host, [
            (requirement.required_bytes, requirement.budget_bytes)
            for requirement in task.requirements
        ]

    runs = [list(run) for _, run in groupby(report.tasks, group_key)]
    return [(run[0].task + (f" ×{len(run)}" if run[1:] else ""), run[0]) for run in runs]


def layer_rows(report: MemoryReport, max_rows: int) -> list[LayerRow]:
    """Return the model's tree as rows. Repeats are folded, and the largest layers expand first."""
    children: dict[str, list[LayerMemory]] = defaultdict(list)
    for layer in report.layers[1:]:
        children[layer.name.rpartition(".")[0] or ROOT_LAYER].append(layer)
    root = _tree(report.layers[0], children, 0)
    _fold(root)
    shown = [root]
    collapsed = [root]
    while collapsed:
        row = max(collapsed, key=lambda each: each.peak_bytes + each.kept_bytes)
        collapsed.remove(row)
        remainder = _remainder_row(row, root)
        room = max_rows - len(shown) - len(remainder)
        if len(row.children) <= room or row is root:
            place = shown.index(row) + 1
            shown[place:place] = inside = [*_truncate(row.children, max(room, 2)), *remainder]
            collapsed += [each for each in inside if each.children]
    return shown


def _remainder_row(row: LayerRow, root: LayerRow) -> list[LayerRow]:
    """Return a row for memory outside all children, if it is notable, as a large loss may be."""
    inside = row.children
    sizes = {name: row.by_type[name] - sum(c.by_type[name] for c in inside) for name in row.by_type}
    kept = row.kept_bytes - sum(child.kept_bytes for child in inside)
    if not inside or max(sum(sizes.values()), kept) < _NOTABLE_SHARE * root.peak_bytes:
        return []
    name = "(outside the layers)" if row is root else "(own code)"
    parameters = row.parameters - sum(child.parameters for child in inside)
    return [LayerRow(name, "", row.depth + 1, parameters, sizes, kept, "", None)]


def _tree(layer: LayerMemory, children: dict[str, list[LayerMemory]], depth: int) -> LayerRow:
    inside = [_tree(child, children, depth + 1) for child in children.get(layer.name, [])]
    row = LayerRow(
        layer.name.rpartition(".")[2],
        layer.type,
        depth,
        layer.parameters,
        dict(layer.by_type),
        layer.kept_bytes,
        layer.cache_mode,
        layer.cache_note,
        children=inside,
    )
    for child in inside:
        _add(row, child)
    modes = {child.cache_mode for child in inside}
    if modes - {layer.cache_mode}:
        row.cache_mode = modes.pop() if len(modes) == 1 and layer.output_bytes == 0 else "mixed"
    return row


def _fold(row: LayerRow) -> None:
    """Merge adjacent children that have the same structure into one row, at every depth."""
    runs = [list(run) for _, run in groupby(row.children, _structure)]
    row.children = [run[0] for run in runs]
    for first, *rest in runs:
        for other in rest:
            _merge(first, other)
        if rest:
            first.name, first.count = f"{first.name}-{rest[-1].name}", len(rest) + 1
        _fold(first)


def _structure(row: LayerRow) -> Any:
    inside = [(child.name, _structure(child)) for child in row.children]
    numbered = row.name.rstrip("0123456789")
    return numbered, row.type, row.parameters, row.cache_mode, row.cache_note, inside


def _merge(row: LayerRow, repeat: LayerRow) -> None:
    _add(row, repeat)
    for child, other in zip(row.children, repeat.children, strict=True):
        _merge(child, other)


def _add(row: LayerRow, other: LayerRow) -> None:
    row.parameters += other.parameters
    row.kept_bytes += other.kept_bytes
    for name in MEMORY_TYPES:
        row.by_type[name] += other.by_type[name]


def _truncate(rows: list[LayerRow], max_rows: int) -> list[LayerRow]:
    """Shorten a list of rows by summing those at its end into one."""
    if len(rows) <= max_rows:
        return rows
    rest = rows[max_rows - 1 :]
    modes = {row.cache_mode for row in rest}
    mode = modes.pop() if len(modes) == 1 else "mixed"
    empty = dict.fromkeys(MEMORY_TYPES, 0)
    others = LayerRow(f"and {len(rest)} more", "", rest[0].depth, 0, empty, 0, mode, None)
    for row in rest:
        _add(others, row)
    return [*rows[: max_rows - 1], others]
