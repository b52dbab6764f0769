"""This module has three models with random data, and a scheduler that logs each step's time."""

import json
import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

KIND = os.environ["KIND"]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 96), nn.Linear(96, 10)
        layer = nn.TransformerEncoderLayer(96, 4, 384, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)).mean(1))


def build():
    if KIND == "transformer":
        return Transformer()
    if KIND == "mlp":
        hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))
    first = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 49, 10))


def data():
    dice = torch.Generator().manual_seed(0)
    if KIND == "transformer":
        tokens = torch.randint(256, (51_200, 16), generator=dice)
        return TensorDataset(tokens, tokens[:, 0] % 10)
    images = torch.randn(51_200, 1, 28, 28, generator=dice)
    return TensorDataset(images, images[:, 0, 0, :10].argmax(1))


def clock(optimizer):
    times = []

    def note(step):
        times.append(time.perf_counter())
        if step == int(os.environ["STEPS"]) and os.environ["RANK"] == "0":
            with open(os.environ["TIMES"], "w") as file:
                json.dump(times, file)
        return 1.0

    return torch.optim.lr_scheduler.LambdaLR(optimizer, note)
