"""This compares auto plans with torch's checkpoint_sequential, at each budget that it meets.

Models that are not a Sequential, which checkpoint_sequential cannot take, get budgets that are
shares of their peak without checkpointing.
"""

import sys

import torch

from tests.memory.plan_comparison import compare, measure, measure_plan, planner_for
from tests.memory.zoo import CASES

MODELS = ["deep mlp", "encoder stack", "resnet-18", "bottleneck resnet", "mobilenet", "conv1d"]
MODELS += ["cnn", "conv3d", "mlp with batch norm"]
OTHER_MODELS = ["u-net", "bi-lstm", "nn.Transformer", "gpt-2", "t5", "llama", "swin"]
SHARES = [0.9, 0.7, 0.5]


def at_shares(name):
    """Yield the budget, the peak and the added FLOPs, as shares of a step without a plan."""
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
