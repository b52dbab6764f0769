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


class Noting:
    def post_update(self, context):
        note(context.rank, context.step)


class Sleeping:
    """This hook stands in for the time that a step waits for its GPU."""

    def post_update(self, context):
        time.sleep(0.05)
