"""This compares the memory report of four scripts with the allocator's peak in real steps."""

import os
import sys

import dlctl
from benchmarks.figures import Targets
from tests.memory.reference_script import true_script_peak
from tests.support import ROOT

SCRIPTS = {
    "DDP loop": ["plain_loop.py"],
    "FSDP2 loop": ["plain_loop.py", "--fsdp"],
    "Trainer": ["hf_trainer.py"],
    "Lightning": ["lightning_module.py"],
}


def main():
    targets = Targets()
    os.chdir(ROOT / "tests/support/scripts")
    for name, (script, *args) in SCRIPTS.items():
        args.append("--width=512")
        predicted = dlctl.memory_report(script, args=args, nproc_per_node=2).peak_bytes
        measured = true_script_peak(os.path.abspath(script), args)
        targets.at_most(
            f"{name}, error of {measured >> 20} MiB", abs(predicted / measured - 1), 0.03
        )
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
