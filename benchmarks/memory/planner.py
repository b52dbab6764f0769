"""Auto plans against torch's checkpoint_sequential, at every budget that the latter meets.

Both sides are run for real: the peak is the allocator's, and FLOPs are FlopCounterMode's.
Models that it cannot take, being no Sequential, are held to shares of their plain peak.
"""

import sys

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

MODELS = ["deep mlp", "encoder stack", "resnet-18", "bottleneck resnet", "mobilenet", "conv1d"]
MODELS += ["cnn", "conv3d", "mlp with batch norm"]
OTHER_MODELS = ["u-net", "bi-lstm", "nn.Transformer", "gpt-2", "t5", "llama", "swin"]
SHARES = [0.9, 0.7, 0.5]
SEGMENTS = [2, 3, 4, 6, 10]


class InSegments(torch.nn.Module):
    def __init__(self, sequential, segments):
        super().__init__()
        self.sequential, self.segments = sequential, segments

    def forward(self, x):
        return checkpoint_sequential(self.sequential, self.segments, x, use_reentrant=False)


def measure(case, change):
    """The peak and FLOPs of a step of the changed model."""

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
    """Yields the segments, then as shares of the plain step: budget, peak, and both added FLOPs."""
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
    """The peak and FLOPs under the plan for this budget; None for both if there is none."""
    plan = planner.cheapest(lambda trace: trace.peak_bytes - budget)

    def planned(model):
        apply_cache_settings(model, plan.cache, torch.device("cpu"))
        return model

    return measure(case, planned) if plan else (None, None)


def at_shares(name):
    """Yields, as shares of the plain step: budget, peak and added FLOPs."""
    case, planner = CASES[name], planner_for(name)
    plain_peak, plain_flops = measure(case, lambda model: model)
    for share in SHARES:
        peak, flops = measure_plan(case, planner, int(share * plain_peak))
        yield share, peak and peak / plain_peak, flops and flops / plain_flops - 1


def cells(peak, added):
    return f"{'no plan':>21}" if peak is None else f"{peak:8.1%}{added:13.1%}"


def main():
    torch.set_num_threads(1)
    print(f"{'model':20}{'segments':>9}{'budget':>8}{'peak':>8}{'added: auto':>13}{'theirs':>8}")
    held = True
    for name in sys.argv[1:] or MODELS + OTHER_MODELS:
        if name in OTHER_MODELS:
            for budget, peak, ours in at_shares(name):
                held &= peak is None or peak <= budget
                print(f"{name:29}{budget:8.1%}{cells(peak, ours)}", flush=True)
            continue
        for count, budget, peak, ours, theirs in compare(name):
            held &= peak is not None and peak <= budget and ours <= theirs
            print(f"{name:20}{count:9}{budget:8.1%}{cells(peak, ours)}{theirs:8.1%}", flush=True)
    print("Never over budget, and never more FLOPs:", "yes" if held else "NO")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
