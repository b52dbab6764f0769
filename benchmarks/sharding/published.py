"""This compares the estimate for Llama 3.1 8B with torchtitan's published peaks. It uses no GPU.

The source is benchmarks/llama3_h100_202412_torchtitan.md in the torchtitan repository: reserved
memory on H100s, with 2 × 8,192 tokens each, float32 shards, bf16 and AdamW. torchtitan recomputed
chosen operators, which cache modes cannot express. So the comparison is of what 128 GPUs save over
8, which does not depend on the activations.
"""

import sys

from benchmarks.figures import Targets
from benchmarks.gpu.memory import predicted_reserved_bytes
from tests.memory.reports import LLAMA_8B, report_of

GIB = 1 << 30
PUBLISHED = {8: 82.4, 128: 67.0}


def main():
    tokens = {"shape": [8192], "dtype": "int64"}
    settings = {
        "model": LLAMA_8B,
        "example": {"input_ids": tokens, "labels": tokens},
        "training": {"batch_size": 2, "precision": "bf16"},
        "cache": {"default": "none"},
        "sharding": {"over": "all"},
    }
    print(f"{'GiB':22}{'published':>10}{'reserved':>10}{'tensors':>10}")
    rows = {}
    for gpus, published in PUBLISHED.items():
        report = report_of(settings, device="cuda", workers=gpus, per_host=8)
        reserved = predicted_reserved_bytes(report)
        rows[f"{gpus} GPUs"] = [published, reserved / GIB, report.peak_bytes / GIB]
    rows["difference"] = [few - many for few, many in zip(*rows.values(), strict=True)]
    for name, row in rows.items():
        print(f"{name:22}" + "".join(f"{each:10.1f}" for each in row))
    published, predicted, _ = rows["difference"]
    targets = Targets()
    targets.at_most("error of the predicted difference", abs(predicted / published - 1), 0.15)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
