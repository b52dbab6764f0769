"""Defines the two models that dlctl and the other servers serve."""

import itertools
import os

import numpy as np
import torch
from torch import nn

WIDTHS = {"tiny": [256], "wide": [2048, 2048]}


def build(kind):
    widths, layers = [784, *WIDTHS[kind]], []
    for first, second in itertools.pairwise(widths):
        layers += [nn.Linear(first, second), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


def data():
    return [(torch.rand(784), 0)]


def for_a_peer():
    """Return a function from a list of rows to a list of scores, for the other servers."""
    torch.set_num_threads(1)
    model = build(os.environ["KIND"]).eval()

    @torch.inference_mode()
    def scores(rows):
        return model(torch.from_numpy(np.array(rows, dtype=np.float32))).tolist()

    return scores
