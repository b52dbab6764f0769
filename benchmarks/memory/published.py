"""This compares estimates for CUDA with published measurements. It uses no GPU.

tests/memory/published_runs.py names the sources.
"""

import sys

from tests.memory.published_runs import BERT, MIB, PUBLISHED, in_nvidia_smi
from tests.memory.reports import report_of


def main():
    print(f"{'compared with publications':28}{'published':>10}{'predicted':>10}{'error':>8}")
    errors = []
    for name, settings, measure, published in PUBLISHED:
        predicted = measure(report_of(settings, device="cuda")) / MIB
        errors.append(predicted / published - 1)
        print(f"{name:28}{published:10,.0f}{predicted:10,.0f}{errors[-1]:+8.1%}", flush=True)
    freeing = {"factory": BERT["model"], "args": {"keeps_gradients": False}}
    today = in_nvidia_smi(report_of({**PUBLISHED[1][1], "model": freeing}, device="cuda")) / MIB
    print(f"BERT-large, 4 × 512, if gradients are freed as dlctl frees them: {today:,.0f}")
    held = max(map(abs, errors)) <= 0.15
    print("Sizes in MiB. Within 15%:", "yes" if held else "NO")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
