"""This module measures the true peak of a plain PyTorch step, from the CPU allocator's events.

It shares no code with dlctl's trace or with --verify, and sees what kernels allocate inside.
"""

import gc

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile, record_function

STEADY = "steady step"


def true_peak(make_step):
    """`make_step` must also build the model and the batch, as the profiler sees no older block."""
    gc.freeze()  # older garbage must not count, and collecting it is slow
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step = make_step()
            step()
            gc.collect()
            with record_function(STEADY):
                step()
    finally:
        gc.unfreeze()
    pending = list(profiler.profiler.kineto_results.experimental_event_tree())
    changes, start = [], 0
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == _EventType.Allocation:
            fields = event.extra_fields
            changes.append((event.start_time_ns, fields.ptr, fields.alloc_size))
        elif event.name == STEADY:
            start = event.start_time_ns
    sizes, held, peak = {}, 0, 0
    for time, address, size in sorted(changes):
        held -= sizes.pop(address, 0)
        if size > 0:
            sizes[address] = size
            held += size
        if time >= start:
            peak = max(peak, held)
    return peak


def training_step(model, batch, optimizer=None, precision=None, accumulate=1, clip_norm=None):
    optimizer = optimizer or torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

    def step():
        for _ in range(accumulate):
            with torch.autocast("cpu", precision, enabled=precision is not None):
                loss = loss_of(model, batch)
            loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    return step


def loss_of(model, batch):
    if isinstance(batch, dict):
        return model(**batch)["loss"]
    return torch.nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])


def inference_step(model, batch):
    model.eval()
    named = {k: v for k, v in batch.items() if k != "labels"} if isinstance(batch, dict) else {}
    ordered = [] if named else batch[:-1]

    @torch.no_grad()
    def step():
        model(*ordered, **named)

    return step
