"""This is an MLP of Fashion-MNIST's size on random data. Its workers log each step to a file."""

import os
import time
from pathlib import Path

import torch
from torch import nn


def model():
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers)


def data():
    return torch.utils.data.TensorDataset(torch.randn(4096, 784), torch.randint(10, (4096,)))


def note(rank, step):
    with Path(os.environ["STEPS"]).open("a") as file:
        file.write(f"{time.time()} {os.getpid()} {rank} {step}\n")


def noting_optimizer(params):
    """Return AdamW, which logs its steps as the stock script does: with no hook of dlctl's."""

    def note_step(optimizer, *_):
        note(torch.distributed.get_rank(), int(next(iter(optimizer.state.values()))["step"]))

    optimizer = torch.optim.AdamW(params)
    if torch.distributed.is_initialized():  # The memory check steps it too.
        optimizer.register_step_post_hook(note_step)
    return optimizer


class Noting:
    def post_update(self, context):
        note(context.rank, context.step)


class Sleeping:
    """This hook stands in for the time that a step waits for its GPU."""

    def post_update(self, context):
        time.sleep(0.05)
