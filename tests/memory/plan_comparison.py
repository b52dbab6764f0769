"""These helpers compare auto plans with torch's checkpoint_sequential.

Both are really run: the peak is the allocator's, and the FLOPs are FlopCounterMode's.
"""

import torch
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

from dlctl.memory.planner.search import Planner, TracedPlan
from dlctl.memory.trace.source import TraceSource
from dlctl.model.activations.policy import apply_cache_settings
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from tests.memory.reference_steps import training_step, true_peak
from tests.memory.reports import settings_of
from tests.memory.zoo import CASES

SEGMENTS = [2, 3, 4, 6, 10]


class InSegments(torch.nn.Module):
    def __init__(self, sequential, segments):
        super().__init__()
        self.sequential, self.segments = sequential, segments

    def forward(self, x):
        return checkpoint_sequential(self.sequential, self.segments, x, use_reentrant=False)


def measure(case, change):
    """Return the peak and the FLOPs of one step of the changed model."""

    def make_step():
        return training_step(change(case.model()), case.batch())

    step = make_step()
    with FlopCounterMode(display=False) as counter:
        step()
    return true_peak(make_step), counter.get_total_flops()


def planner_for(name):
    config = RunConfig.model_validate(settings_of(name))
    source = TraceSource(config, "training", "cpu", CacheSettings())

    def trace(cache, **options):
        return source.trace(config.training.batch_size, cache, **options)

    return Planner(source.tracer.model, trace, TracedPlan(CacheSettings(), source.first), "cpu")


def compare(name, segments=SEGMENTS):
    """Yield one row for each number of segments that checkpoint_sequential can run.

    A row has that number, the budget, the plan's peak, and the FLOPs that the plan and
    checkpoint_sequential add. All but the first are shares of a step without checkpointing.
    """
    case, planner = CASES[name], planner_for(name)
    plain_peak, plain_flops = measure(case, lambda model: model)
    for count in (each for each in segments if each <= len(case.model())):
        try:
            budget, their_flops = measure(case, lambda model, n=count: InSegments(model, n))
        except RuntimeError:
            continue  # a segment begins with an in-place layer, which it cannot recompute
        peak, flops = measure_plan(case, planner, budget)
        added = flops and flops / plain_flops - 1, their_flops / plain_flops - 1
        yield count, budget / plain_peak, peak and peak / plain_peak, *added


def measure_plan(case, planner, budget):
    """Return the peak and the FLOPs under the plan for this budget, or two Nones if none fits."""
    plan = planner.cheapest(lambda trace: trace.peak_bytes - budget)

    def planned(model):
        apply_cache_settings(model, plan.cache, torch.device("cpu"))
        return model

    return measure(case, planned) if plan else (None, None)
