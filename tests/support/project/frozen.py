"""Models with a large frozen layer, and hooks that change it."""

import os

import numpy as np
import torch
from torch import nn

import dlctl

WIDTH = 1 << 15
_DRAWN_AT_IMPORT = torch.from_numpy(np.random.default_rng().normal(0, 0.01, (WIDTH, 5)))


def build(features=5, classes=3, scale=1.0, noise=False):
    model = nn.Sequential(
        nn.Linear(features, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, classes)
    )
    model[0].requires_grad_(False).weight.mul_(0.01 * scale)
    if noise:  # No seed reaches this generator.
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
        model[0].weight.normal_(std=0.01, generator=generator)
    return model


class ShrinksFirstRows(dlctl.Hook):
    """Changes a frozen weight in a way that torch does not record, as moving averages do."""

    def post_update(self, context):
        weight = context.model[0].weight.data
        if not hasattr(weight, "to_local"):
            weight[:8].mul_(0.5)
        elif context.rank == 0:
            weight.to_local()[:8].mul_(0.5)


class Thaws(dlctl.Hook):
    """Trains the frozen layer for steps 2 and 3 alone."""

    def post_update(self, context):
        context.model[0].requires_grad_(context.step in (1, 2))


def all_weights(model, lr):
    return torch.optim.SGD(model.parameters(), lr=lr)


def from_import():
    model = build()
    model[0].weight.copy_(_DRAWN_AT_IMPORT)
    return model


def thawed():
    return build().requires_grad_(True)
