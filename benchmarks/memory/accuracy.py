"""This compares the peaks of dlctl, MemTracker and torchinfo with the allocator's true peak."""

import statistics
import sys

import torch
import torchinfo
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from dlctl.model.activations.policy import apply_cache_settings
from dlctl.spec.run.activations import CacheSettings
from tests.memory.reference_steps import inference_step, training_step, true_peak
from tests.memory.reports import report_of, settings_of
from tests.memory.zoo import CASES

COLUMNS = ["training", "inference", "mixed cache", "MemTracker", "torchinfo"]


def mem_tracker_peak(case):
    batch = case.batch()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model = case.model()
        batch = torch.utils._pytree.tree_map(mode.from_tensor, batch)
        optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
        step = training_step(model, batch, optimizer)
        step()
        tracker = MemTracker()
        tracker.track_external(model, optimizer, *torch.utils._pytree.tree_leaves(batch))
        with tracker:
            step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def torchinfo_size(case):
    batch = case.batch()
    inputs = batch if isinstance(batch, dict) else batch[:-1]
    found = torchinfo.summary(case.model(), input_data=inputs, mode="train", verbose=0)
    return found.total_input + found.total_output_bytes + found.total_param_bytes


def errors_of(name):
    case = CASES[name]

    def with_cache_modes():
        model = case.model()
        apply_cache_settings(model, CacheSettings(layers=case.mixed_cache), torch.device("cpu"))
        return training_step(model, case.batch())

    training = true_peak(lambda: training_step(case.model(), case.batch()))
    inference = true_peak(lambda: inference_step(case.model(), case.batch()))
    errors = {
        "training": report_of(settings_of(name)).peak_bytes / training - 1,
        "inference": report_of(settings_of(name), mode="inference").peak_bytes / inference - 1,
    }
    if case.mixed_cache:
        report = report_of(settings_of(name, cache={"layers": case.mixed_cache}))
        errors["mixed cache"] = report.peak_bytes / true_peak(with_cache_modes) - 1
    for peer, estimate in (("MemTracker", mem_tracker_peak), ("torchinfo", torchinfo_size)):
        try:
            errors[peer] = estimate(case) / training - 1
        except Exception:
            errors[peer] = None
    return training, errors


def cell(errors, column):
    if column not in errors:
        return " " * 13
    return f"{'fails':>13}" if errors[column] is None else f"{errors[column]:+13.2%}"


def main():
    torch.set_num_threads(1)
    print(f"{'model':20}{'true MiB':>9}", *(f"{column:>12}" for column in COLUMNS))
    table = []
    for name in sys.argv[1:] or CASES:
        peak, errors = errors_of(name)
        table.append(errors)
        print(
            f"{name:20}{peak / 2**20:9.1f}", *(cell(errors, c) for c in COLUMNS), sep="", flush=True
        )
    sizes = {}
    for column in COLUMNS:
        tried = [errors[column] for errors in table if column in errors]
        found = sizes[column] = [abs(error) for error in tried if error is not None]
        if found:
            print(
                f"{column}: {sum(each <= 0.01 for each in found)} of {len(tried)} within 1%, "
                f"median {statistics.median(found):.2%}, worst {max(found):.2%}, "
                f"{len(tried) - len(found)} failed"
            )
    held = (
        statistics.mean(each <= 0.01 for each in sizes["training"]) >= 0.9
        and max(sizes["training"]) <= 0.03
        and statistics.mean(each <= 0.03 for each in sizes["inference"]) >= 0.9
        and max(sizes["mixed cache"], default=0) <= 0.01
    )
    print("Targets met:", "yes" if held else "NO")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
