"""The strategy benchmarks add these parts to a copy of the Fashion-MNIST example."""

import os
import time

import torch
from torch.nn.functional import cross_entropy


def linear_decay(optimizer, total_steps):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_steps)


def paced_step(seconds, slow_factor):
    """Pad a step with sleep, so that it takes the same time however few cores the workers share."""

    def step(model, batch):
        began = time.monotonic()
        loss = cross_entropy(model(batch[0]), batch[1])
        pace = seconds * (slow_factor if os.environ["RANK"] == "3" else 1)
        time.sleep(max(0, began + pace - time.monotonic()))
        return loss

    return step
