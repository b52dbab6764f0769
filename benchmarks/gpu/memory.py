"""Compares the memory report's peaks with the allocator's own, for ten models.

Each model runs in a new process, so that it starts with an empty allocator and fails alone.
Three run again as the first of eight shards, in real FSDP2 steps whose peers are imaginary.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.figures import Targets
from benchmarks.gpu.cases import cases, run_file
from benchmarks.gpu.parts import exit_with
from dlctl.memory.accounting import CUDA_HEADROOM
from dlctl.spec.run.sharding import OLDEST_TORCH_FOR_SHARDING
from dlctl.torch_compat import RELEASE
from tests.memory.reports import report_of

MIB = 1 << 20
LIMITS = {"allocated": 0.03, "reserved": CUDA_HEADROOM}
SHARDED = ["bert-base", "gpt-2", "llama-370m"]
_BYTES_FOR_A_MODEL = 18 << 30
_MEASURE = "import sys; from benchmarks.gpu.memory import measure; measure(*sys.argv[1:])"


def predicted_reserved_bytes(report) -> int:
    """Return what the allocator should reserve on a GPU with room, where it keeps its cache."""
    parts = report.tasks[0].requirements[0].parts
    return parts["tensors"] + parts.get("allocator", 0) + report.reclaimable_bytes


def measure(name: str, device: str) -> None:
    """Print one model's peaks as JSON. They are those of a second real step."""
    name, _, shards = name.partition(" / ")
    settings = run_file(name, device, steps=2) | {"sharding": {"over": "all" if shards else "none"}}
    report = report_of(settings, device=device, workers=int(shards or 1), verify=True)
    if report.measured_peak_bytes is None:
        sys.exit("; ".join(report.warnings))
    peaks = {"allocated": (report.peak_bytes, report.measured_peak_bytes)}
    if device == "cuda":  # a CPU's allocator has no cache
        peaks["reserved"] = predicted_reserved_bytes(report), torch.cuda.max_memory_reserved()
    row = {"parameters": report.parameters, "method": report.method, "by_type": report.by_type}
    for kind, (predicted, measured) in peaks.items():
        row[kind] = {
            "predicted": predicted,
            "measured": measured,
            "error": predicted / measured - 1,
        }
    print(json.dumps(row))


def _in_new_process(name: str, device: str) -> dict:
    command = [sys.executable, "-c", _MEASURE, name, device]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"failure": done.stderr.strip()[-2000:] or f"exit code {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def _models_at_once(device: str) -> int:
    """Most of the time goes to imports and tracing, and each process counts only its own peak."""
    cores = os.cpu_count() or 1
    if device == "cpu":
        return min(cores, 4)
    return max(1, min(cores, torch.cuda.mem_get_info()[0] // _BYTES_FOR_A_MODEL))


def _cells(peak: dict | None) -> str:
    if peak is None:
        return f"{'-':>11}{'-':>10}{'-':>8}"
    return f"{peak['predicted'] / MIB:11,.1f}{peak['measured'] / MIB:10,.1f}{peak['error']:+8.1%}"


def main(device: str, output: str) -> int:
    chosen = {name: case for name, case in cases(device).items() if name != "small mlp"}
    if RELEASE >= OLDEST_TORCH_FOR_SHARDING:
        chosen |= {f"{name} / 8": chosen[name] for name in SHARDED}
    print(f"{'':25}{'peak allocated, MiB':>29}{'peak reserved, MiB':>29}")
    print(f"{'model':14}{'batch':>5}{'':6}" + f"{'predicted':>11}{'measured':>10}{'error':>8}" * 2)
    rows = {}
    with ThreadPoolExecutor(_models_at_once(device)) as pool:
        names = {pool.submit(_in_new_process, name, device): name for name in chosen}
        for future in as_completed(names):
            name, row = names[future], future.result()
            case = chosen[name]
            rows[name] = {"batch_size": case.batch_size, "precision": case.precision} | row
            cells = "".join(_cells(row.get(kind)) for kind in LIMITS)
            shown = f"  FAILED\n{row['failure']}" if "failure" in row else cells
            print(f"{name:14}{case.batch_size:5}{case.precision:>6}{shown}")
            Path(output).write_text(json.dumps(rows, indent=2) + "\n")  # time may run out
    targets = Targets()
    targets.at_least("models measured", sum("allocated" in row for row in rows.values()), len(rows))
    for kind, limit in LIMITS.items():
        if errors := [abs(row[kind]["error"]) for row in rows.values() if kind in row]:
            targets.at_most(f"worst error of the peak {kind}", max(errors), limit)
    return targets.exit_code


if __name__ == "__main__":
    exit_with(main)
