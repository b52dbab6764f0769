"""This module finds settings with which a run would fit. Each remedy is confirmed by a trace."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from dlctl.errors import DlctlError
from dlctl.memory import accounting
from dlctl.memory.accounting import MemoryRequirement
from dlctl.memory.analysis.sizer import RunSizer
from dlctl.memory.footprint import WorkerFootprint
from dlctl.memory.trace.step_trace import STATE_ROLES, Trace
from dlctl.model.factories import parameter_names, resolve
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import format_size

_MOST_ACCUMULATIONS_TRIED = 3
_MORE_WORKERS_HINT = (
    "or shard it over more workers: `dlctl memory-report --workers N` says whether N are enough"
)


class Change(NamedTuple):
    """Settings to pass to `--set`, with a note that names the technique."""

    settings: dict[str, Any]
    note: str = ""


def find_remedies(base: RunSizer, largest_batch: int) -> list[str]:
    """Return lines that name settings which fit, or else that say why there are none."""
    floor = base.without_activations(sum(map(base.given.trace.bytes_of, STATE_ROLES)))
    state_fits = accounting.worst_excess(floor, base.request.budgets, headroom=False) <= 0
    search = _Search(base)
    ways = [*search.more_sharding(), *(search.single_changes(largest_batch) if state_fits else ())]
    ways = ways or (search.combination() if state_fits else []) or search.sharded_combination()
    if not ways:
        return search.failure() if state_fits else _too_large_advice(base, floor)
    return [f"{'or' if n else 'it fits'} with {_format_changes(way)}" for n, way in enumerate(ways)]


class _Search:
    """This class tries single changes, and then ever larger combinations of them."""

    def __init__(self, base: RunSizer) -> None:
        self._base = base
        self._changes = list(_other_changes(base))
        self._sharded: dict[str, RunSizer | None] = {}
        self._closest = base.excess(base.chosen.trace), base.footprint(base.chosen.trace)

    def more_sharding(self) -> Iterator[list[Change]]:
        """Yield the least sharding that fits with no other change, if there is one."""
        for change in _sharding_changes(self._base):
            sizer = self._sharded[change.note] = self._changed([change])
            if sizer and sizer.update_fits() and self._fits(sizer, sizer.chosen.trace):
                yield [_with_requirement(change, sizer)]
                return

    def sharded_combination(self) -> list[list[Change]]:
        """Try the most sharding with a smaller batch and a plan, and then with offloading too."""
        base, most = self._base, list(_sharding_changes(self._base))[-1:]
        sizer = self._sharded[most[0].note] if most else None
        if sizer and (more := self._batch_and_plan(sizer)) is not None:
            return [[*most, *more]]
        if not base.training or base.request.device == "cpu" or base.config.sharding.offload:
            return []
        over = {"sharding.over": "host"} if not most and not base.shards else {}
        note = "weights and optimizer state wait in host RAM, which is slower"
        changes = [*most, Change(over | {"sharding.offload": True}, note)]
        if (sizer := self._changed(changes)) and (more := self._batch_and_plan(sizer)) is not None:
            return [[*changes, *more]]
        return []

    def single_changes(self, largest_batch: int) -> Iterator[list[Change]]:
        base = self._base
        if largest_batch:
            yield [_batch(largest_batch)]
            yield from self._accumulation(largest_batch)
        if not base.is_auto and (plan := self._plan(base, base.size)):
            yield [plan]
        for change in self._changes:
            if (sizer := self._changed([change])) and self._fits(sizer, sizer.chosen.trace):
                yield [change]

    def combination(self) -> list[list[Change]]:
        for count in range(len(self._changes) + 1):
            for changes in itertools.combinations(self._changes, count):
                sizer = self._changed(changes) if changes else self._base
                if sizer and (more := self._batch_and_plan(sizer)) is not None:
                    return [[*changes, *more]]
        return []

    def failure(self) -> list[str]:
        base, (_, footprint) = self._base, self._closest
        requirement = _tightest_requirement(base, footprint)
        tried = ["activation checkpointing"] * base.training + [c.note for c in self._changes]
        hint = "use shorter or smaller examples, a smaller model, or a device with more memory"
        if "metric_outputs" in requirement.parts:
            hint = "metrics keep every output: set training.eval_steps, or return less from `step`"
        elif requirement.phase == "evaluation":
            hint = "make data.eval's examples smaller, or give an evaluator task more memory"
        elif requirement.phase == "loading":
            hint = "build the model in its final dtype, and load its weights with mmap=True"
        return [
            f"no batch size fits, even with {' and '.join(tried)}: "
            f"at best {requirement.phase} needs {format_size(requirement.required_bytes)}",
            hint,
        ]

    def _accumulation(self, largest_batch: int) -> Iterator[list[Change]]:
        """Yield a smaller batch that keeps the examples of each update, if there is one."""
        base = self._base
        total = base.size * base.config.training.accumulate
        sizes = (size for size in range(largest_batch, 0, -1) if total % size == 0)
        for size in itertools.islice(sizes, _MOST_ACCUMULATIONS_TRIED if base.training else 0):
            note = f"gradient accumulation, still {total:,} examples for each update"
            changes = [_batch(size), Change({"training.accumulate": total // size}, note)]
            if (sizer := self._changed(changes)) and self._fits(sizer, sizer.chosen.trace):
                yield changes
                return

    def _batch_and_plan(self, sizer: RunSizer) -> list[Change] | None:
        """Return what else these settings need in order to fit, or None if nothing is enough."""
        if not sizer.update_fits():
            self._fits(sizer, sizer.given.trace)
            return None
        chosen = sizer.chosen
        if self._fits(sizer, chosen.trace):
            return []
        if not sizer.is_auto and (plan := self._plan(sizer, sizer.size)):
            return [plan]
        if sizer.size == 1:
            return None
        if sizer is not self._base:
            larger = sizer.try_trace(sizer.size + 1, chosen.cache)
            if size := sizer.largest_batch(chosen, larger):
                return [_batch(size)]
        # BatchNorm cannot train on a single example.
        size = 1 if (trace := sizer.try_trace(1, chosen.cache)) else 2
        if trace and self._fits(sizer, trace):
            return [_batch(1)]
        plan = self._plan(sizer, size)
        return [_batch(size), plan] if plan else None

    def _plan(self, sizer: RunSizer, size: int) -> Change | None:
        if not sizer.training or not sizer.update_fits():
            return None
        try:
            planned = sizer.planned(size)
        except DlctlError:
            return None
        if not self._fits(sizer, planned.trace):
            return None
        summary = sizer.planner(size).describe(planned).summary
        kind = "checkpointing" if "none" in str(planned.cache.model_dump()) else "offloading"
        return Change({"cache.default": "auto"}, f"activation {kind}: {summary}")

    def _changed(self, changes: Sequence[Change]) -> RunSizer | None:
        data = self._base.config.to_data()
        for key, value in (pair for change in changes for pair in change.settings.items()):
            *path, last = key.split(".")
            section = data
            for part in path:
                section = section.setdefault(part, {})
            section[last] = value
        try:
            return self._base.with_config(RunConfig.model_validate(data))
        except (DlctlError, ValidationError):
            return None  # the model does not run with these settings

    def _fits(self, sizer: RunSizer, trace: Trace) -> bool:
        footprint = sizer.footprint(trace)
        if self._closest[1].evaluation and not footprint.evaluation:
            return False  # evaluation fails with these settings
        excess = sizer.excess(trace)
        if excess < self._closest[0]:
            self._closest = excess, footprint
        return excess <= 0


def _sharding_changes(base: RunSizer) -> Iterator[Change]:
    """Yield each way to spread the model over more of the run's workers, the fewest first."""
    config, hosts = base.config, base.request.worker_hosts
    for scope in config.sharding.scopes(hosts, config.strategy.traits.syncs_in_rounds):
        replicas = config.with_sharding(scope).sharding.replicas(hosts)
        if base.training and replicas and len(replicas[0]) > (base.shards or 1):
            yield Change({"sharding.over": scope}, f"sharded over {len(replicas[0])} workers")


def _with_requirement(change: Change, sizer: RunSizer) -> Change:
    footprint, budgets = sizer.footprint(sizer.chosen.trace), sizer.request.budgets
    size = format_size(accounting.task_requirements(footprint, budgets[0])[0].required_bytes)
    devices = "workers" if sizer.request.device == "cpu" else "GPUs"
    return change._replace(note=f"{size} on each of {len(budgets)} {devices}")


def _other_changes(base: RunSizer) -> Iterator[Change]:
    """Yield the changes other than batch size and cache modes, the least intrusive first."""
    training = base.config.training
    if base.training:
        yield from _optimizer_changes(base)
    if training.precision == "fp32":
        yield Change({"training.precision": "bf16"}, "mixed precision")
    else:  # autocast keeps a copy of each weight, which can outweigh what it saves
        yield Change({"training.precision": "fp32"}, "no mixed precision")
    if base.training and training.accumulate > 1:
        yield Change({"training.accumulate": 1}, "no gradient accumulation")


def _optimizer_changes(base: RunSizer) -> Iterator[Change]:
    optimizer = base.source.tracer.workload.optimizer
    if any(group.get("fused") for group in optimizer.param_groups):
        return
    args = base.config.optimizer.args
    names = parameter_names(resolve(base.config.optimizer, ("optimizer",)))
    one_at_a_time = {"optimizer.args.foreach": False}
    # torch's Adagrad has a fused kernel for the CPU alone.
    has_kernel = base.request.device == "cpu" or not isinstance(optimizer, torch.optim.Adagrad)
    if "fused" in names and has_kernel:
        settings = {"optimizer.args.fused": True} | (one_at_a_time if args.get("foreach") else {})
        yield Change(settings, "a fused optimizer")
    elif "foreach" in names and args.get("foreach", base.request.device == "cuda") is not False:
        yield Change(one_at_a_time, "an optimizer that updates one tensor at a time")


def _too_large_advice(base: RunSizer, floor: WorkerFootprint) -> list[str]:
    requirement = _tightest_requirement(base, floor)
    least = format_size(requirement.required_bytes)
    if requirement.phase == "loading" and requirement.memory == "RAM":
        return [
            f"no batch size fits: building the model and loading its weights needs {least}",
            "build it in its final dtype, load its weights with mmap=True, or give it more RAM",
        ]
    what = "weights, gradients and optimizer state" if base.training else "weights"
    hint = "keep the weights in bfloat16, or use a smaller model or more memory"
    is_tiny = requirement.excess(headroom=False) >= floor.peak_bytes
    can_shard = base.training and not is_tiny and not base.config.strategy.traits.uses_ps_tasks
    if is_tiny:
        hint = "give the task more memory, as even a tiny model would not fit"
    elif base.training:
        hint = (
            "train fewer parameters (freeze layers, or use LoRA), keep the weights in bfloat16, "
            "or choose an optimizer with less state"
        )
    return [
        f"no batch size fits: the task needs {least} before any activations, "
        f"and the {what} take {format_size(floor.peak_bytes)}",
        hint,
        *([_MORE_WORKERS_HINT] if can_shard else []),
    ]


def _tightest_requirement(sizer: RunSizer, footprint: WorkerFootprint) -> MemoryRequirement:
    requirements = (
        requirement
        for budget in sizer.request.budgets
        for requirement in accounting.task_requirements(footprint, budget)
    )
    return max(requirements, key=lambda requirement: requirement.excess(headroom=False))


def _batch(size: int) -> Change:
    return Change({"training.batch_size": size})


def _format_changes(changes: Sequence[Change]) -> str:
    settings = {key: value for change in changes for key, value in change.settings.items()}
    flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in settings.items())
    notes = "; ".join(change.note for change in changes if change.note)
    return f"{flags} ({notes})" if notes else flags
