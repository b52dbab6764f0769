"""This module resolves `sharding.over: auto`, and finds how far a sharded cluster may shrink."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from dlctl.errors import DlctlError
from dlctl.memory import accounting
from dlctl.memory.analysis.sizer import RunSizer
from dlctl.memory.messages import ShardingPlan
from dlctl.memory.strategy_overhead import TaskRole
from dlctl.memory.trace.step_trace import HOST_ROLES, STATE_ROLES
from dlctl.spec.run.config import RunConfig
from dlctl.spec.units import pluralize

_CLOSE_SHARE = 0.2


def least_sharding(
    config: RunConfig, hosts: list[str], make_sizer: Callable[[RunConfig], RunSizer]
) -> RunSizer:
    """Return the first choice that leaves the headroom free, or that fits, or else the last."""
    close_fit = None
    for scope in config.sharding.scopes(hosts, config.strategy.traits.syncs_in_rounds):
        try:
            sizer = make_sizer(config.with_sharding(scope))
        except DlctlError:
            if close_fit:  # The model cannot be sharded, and does not have to be.
                return close_fit
            raise
        if sizer.fits(headroom=True):
            return sizer
        if not close_fit and sizer.fits():
            close_fit = sizer
    return close_fit or sizer


def describe_sharding(sizer: RunSizer, is_auto: bool) -> ShardingPlan:
    settings, sharded = sizer.config.sharding, sizer.source.tracer.workload.sharded
    assert settings.over != "auto"
    summary = f"over: {settings.over}" + (", the least that fits" if is_auto else "")
    if is_auto and not sizer.fits():
        summary = f"over: {settings.over}, the most that this cluster allows"
    if sharded:
        workers, layers = len(sharded.groups.ranks), len(sharded.layers)
        summary += f"; each copy is split among {pluralize(workers, 'worker')}"
        summary += f", and gathered in {pluralize(layers, 'layer')}"
        summary += ", from host RAM" if sizer.source.tracer.offloads_state else ""
    return ShardingPlan(
        summary=summary,
        over=settings.over,
        is_auto=is_auto,
        shards=sizer.shards or 1,
        layers=list(reversed(sharded.layers.values())) if sharded else [],
        offload=settings.offload,
        min_workers=_min_workers(sizer) if sizer.shards and settings.over == "all" else 1,
    )


def _min_workers(sizer: RunSizer) -> int:
    """Return the fewest workers over which the run would fit. Only the shards grow with fewer."""
    trace, shards = sizer.chosen.trace, sizer.shards or 1
    footprint = sizer.footprint(trace)
    state = trace.curve(block for block in trace.blocks if block.role in STATE_ROLES)
    in_ram = trace.curve(block for block in trace.blocks if block.role in HOST_ROLES)
    resident = footprint.parameter_bytes + footprint.state_bytes
    for workers in range(shards - 1, 0 if sizer.config.sharding.offload else 1, -1):
        growth = shards / workers - 1
        added = (trace.live_bytes + growth * state).max() - trace.live_bytes.max()
        evaluation = footprint.evaluation and dataclasses.replace(
            footprint.evaluation,
            peak_bytes=footprint.evaluation.peak_bytes + math.ceil(growth * resident),
        )
        grown = dataclasses.replace(
            footprint,
            peak_bytes=footprint.peak_bytes + math.ceil(added),
            offloaded_bytes=footprint.offloaded_bytes
            + math.ceil(growth * in_ram.max()) * sizer.config.sharding.offload,
            evaluation=evaluation,
        )
        excess = accounting.worst_excess(grown, sizer.request.budgets, headroom=False)
        # The allocator's overhead does not grow in proportion, so a close case is traced.
        is_close = -excess < _CLOSE_SHARE * grown.peak_bytes
        if excess > 0 or (is_close and workers > 1 and not _fits_on(workers, sizer)):
            return workers + 1
    return 1 if sizer.config.sharding.offload or _fits_on(1, sizer) else 2


def _fits_on(workers: int, sizer: RunSizer) -> bool:
    """Trace the run on fewer workers. A single worker's step is not sharded at all."""
    role = TaskRole(workers=workers, strategy=sizer.config.strategy)
    budgets = [dataclasses.replace(each, task_role=role) for each in sizer.request.budgets]
    config = sizer.config.model_copy(update={"cache": sizer.chosen.cache})
    if workers == 1:
        config = config.with_sharding("none")
    else:  # The tightest budgets are kept, as any host may be the one that is lost.
        by_room = sorted(budgets, key=lambda each: each.device_bytes or each.ram_bytes or math.inf)
        budgets = by_room[:workers]
    request = sizer.request.model_copy(update={"budgets": budgets})
    return RunSizer(request, config, sizer.source.data).fits()
