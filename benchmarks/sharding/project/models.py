"""This module has a transformer with random data, and a scheduler that logs each step's time."""

import json
import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

WIDTH, LAYERS, BATCH_SIZE = (int(os.environ[name]) for name in ("WIDTH", "LAYERS", "BATCH_SIZE"))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 10)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden.mean(1))


def data():
    tokens = torch.randint(256, (16_384, 16), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens, tokens[:, 0] % 10)


def optimizer(parameters):
    # A key's bias has a gradient of pure rounding error, which the usual eps would amplify.
    return torch.optim.AdamW(parameters, lr=1e-4, eps=1e-4, fused=True)


def clock(optimizer):
    times = []

    def note(step):
        times.append(time.perf_counter())
        if step == int(os.environ["STEPS"]) and os.environ["RANK"] == "0":
            with open(os.environ["TIMES"], "w") as file:
                json.dump(times, file)
        return 1.0

    return torch.optim.lr_scheduler.LambdaLR(optimizer, note)
