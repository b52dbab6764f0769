"""A small convolutional network for 8 × 8 images of digits."""

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset


def build() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train_set() -> Subset:
    digits = _digits()
    return Subset(digits, [index for index in range(len(digits)) if index % 5])


def test_set() -> Subset:
    digits = _digits()
    return Subset(digits, range(0, len(digits), 5))


def _digits() -> TensorDataset:
    from sklearn.datasets import load_digits  # imported here, so the model loads without it

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return TensorDataset(images, torch.tensor(digits.target, dtype=torch.int64))
