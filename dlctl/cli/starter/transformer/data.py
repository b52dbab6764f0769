"""Splits a text file into windows. Each target is its input, shifted by one byte."""

from pathlib import Path

import torch
from model import CONTEXT
from torch.utils.data import TensorDataset

HELD_OUT = 0.05


def train_set(path: str) -> TensorDataset:
    text = Path(path).read_bytes()
    return _windows(text[: -int(len(text) * HELD_OUT)])


def eval_set(path: str) -> TensorDataset:
    text = Path(path).read_bytes()
    return _windows(text[-int(len(text) * HELD_OUT) :])


def _windows(text: bytes) -> TensorDataset:
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(windows[:, :-1], windows[:, 1:])
