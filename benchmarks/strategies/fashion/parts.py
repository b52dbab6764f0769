"""The strategy benchmarks add these parts to a copy of the Fashion-MNIST example."""

import os
import time

import torch
from torch import nn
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


def convolutional():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 49, 10))


class Traffic:
    """Logs the bytes a step that a host has sent, by its network interface's own count."""

    def post_update(self, context):
        if context.step == 1:
            self.at_first = self.sent()

    def on_eval(self, context):
        context.log(bytes_per_step=(self.sent() - self.at_first) / (context.step - 1))

    def sent(self):
        with open("/proc/net/dev") as table:
            return next(int(line.split()[9]) for line in table if "eth0:" in line)
