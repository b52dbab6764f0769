"""Notes when training steps end, in the same way for dlctl and for plain PyTorch."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import torch


class Tick(NamedTuple):
    seconds: float
    step: int
    pid: int


def scheduler(
    optimizer: torch.optim.Optimizer, log: str, every: int
) -> torch.optim.lr_scheduler.LRScheduler:
    """Make a scheduler that keeps the rate as it is, and adds a line to `log` every few steps."""
    device = optimizer.param_groups[0]["params"][0].device

    def note(step: int) -> float:
        if step and step % every == 0:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # the host runs ahead of the device
            with open(log, "a") as file:
                file.write(f"{time.time()} {step} {os.getpid()}\n")
        return 1.0

    return torch.optim.lr_scheduler.LambdaLR(optimizer, note)


def ticks(log: Path) -> list[Tick]:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [Tick(float(at), int(step), int(pid)) for at, step, pid in map(str.split, lines)]
