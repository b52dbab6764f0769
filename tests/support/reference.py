"""This module trains in plain PyTorch, without dlctl, to give tests their expected values."""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


def classify(model, batch):
    return cross_entropy(model(*batch[:-1]), batch[-1])


def train_plainly(
    build,
    dataset,
    batch_size,
    *,
    epochs=2,
    loss=classify,
    optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    scheduler=None,
    per_epoch=False,
    clip=None,
    **loader,
):
    torch.manual_seed(0)
    model = build()
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad])
    scheduler = scheduler and scheduler(optimizer)
    for _ in range(epochs):
        for batch in DataLoader(dataset, batch_size, **loader):
            optimizer.zero_grad()
            loss(model, batch).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler and not per_epoch:
                scheduler.step()
        if scheduler and per_epoch:
            scheduler.step()
    return model


def assert_same_weights(weights, model, tolerance=1e-5):
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=tolerance)
