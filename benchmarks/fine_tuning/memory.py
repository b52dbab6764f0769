"""The predicted tensor peak of fine-tuning runs, beside the allocator's peak in real steps."""

import sys
import tempfile
from pathlib import Path

import dlctl
from benchmarks.figures import Targets
from tests.support import command

CASES = {
    "SmolLM2, LoRA": ("chat", {}),
    "SmolLM2, LoRA, float32": ("chat", {"model.dtype": "float32"}),
    "SmolLM2, LoRA, packed": (
        "chat",
        {"data.pack": True, "data.max_length": 256, "training.batch_size": 2},
    ),
    "SmolLM2, all weights, recomputed": ("chat", {"lora": None, "cache.default": "none"}),
    "DistilBERT, all weights": ("classifier", {}),
}


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        for template in ("chat", "classifier"):
            assert command.dlctl("init", template, f"--template={template}", cwd=folder).code == 0
        for name, (template, overrides) in CASES.items():
            run_file = Path(folder, template, "run.yaml")
            report = dlctl.memory_report(run_file, device="cpu", overrides=overrides, verify=True)
            predicted, measured = report.peak_bytes, report.measured_peak_bytes
            print(
                f"{name}: {predicted / 2**20:,.1f} MiB predicted, {measured / 2**20:,.1f} measured"
            )
            targets.at_most(f"{name}, error", abs(predicted / measured - 1), 0.03)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
