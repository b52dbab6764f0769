"""This compares the predicted peak of a sharded step with that of hand-written FSDP2.

The true peak is the CPU allocator's, on the first of four gloo processes.
"""

import sys

import torch

from benchmarks.figures import Targets
from tests.memory.reference_fsdp import true_sharded_peaks
from tests.memory.reports import sharded_report
from tests.memory.zoo import CASES

WORKERS = 4
MODELS = [
    *("deep mlp", "resnet-18", "encoder stack", "nn.Transformer", "gpt-2", "bert"),
    *("frozen bert", "vit", "t5", "llama", "convnext", "swin"),
]
RUNS = [*((name, "fp32") for name in MODELS), ("llama", "bf16"), ("t5", "bf16")]


def main():
    print(f"{'model':24}{'batch':>6}{'true MiB':>10}{'predicted':>11}{'error':>8}")
    runs, predicted = [], []
    for name, precision in RUNS:
        # At a small batch, the gathered layers and the shards are much of the peak.
        for size in (2, CASES[name].batch_size):
            report = sharded_report(name, WORKERS, {"batch_size": size, "precision": precision})
            dtype = torch.bfloat16 if precision == "bf16" else None
            runs.append((name, size, report.sharding.layers, dtype))
            predicted.append(report.peak_bytes)
    errors = []
    peaks = true_sharded_peaks(runs, (WORKERS,))
    for (name, size, _, dtype), ours, true in zip(runs, predicted, peaks, strict=True):
        errors.append(ours / true - 1)
        sizes = f"{true / 2**20:10.1f}{ours / 2**20:11.1f}{errors[-1]:+8.2%}"
        print(f"{name + (', bf16' if dtype else ''):24}{size:6}{sizes}")
    targets = Targets()
    targets.at_most("worst error of the predicted peak", max(map(abs, errors)), 0.03)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
