"""Describes a candidate as an option: its figures, and how it would change the maths."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dlctl.planning.candidates import Candidate
from dlctl.planning.result import PlanOption
from dlctl.protocol.task_specs import TrialResult
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.strategy import ALL_REDUCE


def describe_option(
    candidate: Candidate,
    step_seconds: float | None,
    trial: TrialResult | None,
    original: RunConfig,
    global_batch: int,
) -> PlanOption:
    """Return the option that a candidate is shown as.

    `original` is the user's own run, and `global_batch` the examples in one of its steps.
    """
    config, report = candidate.config, candidate.report
    training, plan = config.training, report.plan if report else None
    required = report.required_bytes if report else trial["peak_bytes"] if trial else None
    option = PlanOption(
        hosts=candidate.hosts,
        overrides=candidate.overrides,
        fits=candidate.fits,
        required_bytes=required,
        exact=config.strategy.kind == ALL_REDUCE and candidate.global_batch == global_batch,
        changes=list(_changes(candidate, original, global_batch)),
        workers=len(candidate.placement.workers),
        batch_size=training.batch_size,
        accumulate=training.accumulate,
        strategy=config.strategy.kind,
        sharding=config.sharding.over + (", offloaded" if config.sharding.offload else ""),
        recomputes=bool(plan and plan.added_flops),
    )
    if step_seconds:
        option.step_seconds = step_seconds
        option.examples_per_second = candidate.global_batch / step_seconds
        steps = _total_steps(candidate, trial["epoch_examples"] if trial else None)
        option.total_seconds = steps * step_seconds if steps else None
    return option


def _changes(candidate: Candidate, original: RunConfig, global_batch: int) -> Iterator[str]:
    config, strategy = candidate.config, candidate.config.strategy
    if strategy.kind != ALL_REDUCE:
        yield (
            f"each host trains alone, and they average every {strategy.averaging_frequency} steps, "
            "which may cost some accuracy"
        )
    elif original.strategy.kind != ALL_REDUCE:
        yield f"all-reduce replaces the run file's {original.strategy.kind}"
    if candidate.global_batch != global_batch:
        yield f"the global batch is {candidate.global_batch:,}, and not {global_batch:,}"
    layers = candidate.estimate.layers if candidate.estimate else ()
    size = config.training.batch_size
    if size != original.training.batch_size and any("BatchNorm" in each.type for each in layers):
        yield f"BatchNorm sees batches of {size:,}, and not {original.training.batch_size:,}"


def _total_steps(candidate: Candidate, epoch_examples: int | None) -> int | None:
    config = candidate.config
    if config.training.steps or epoch_examples is None:
        return config.training.steps
    rounded = math.floor if config.data.drop_last else math.ceil
    return config.training.epochs * int(rounded(epoch_examples / candidate.global_batch))
