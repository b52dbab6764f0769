"""Trains a case in plain PyTorch, as a careful user would. It prints the mean loss."""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.gpu import cases, clock

LEARNING_RATE = 1e-4
CHECKPOINT_STEPS = 100


def train(
    name: str, device: str, steps: int, log: str, every: int, checkpoint: Path | None
) -> None:
    case, on_gpu = cases.cases(device)[name], device == "cuda"
    model = cases.model(name, device).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=on_gpu or None)
    scheduler = clock.scheduler(optimizer, log, every)
    parts = (model, optimizer, scheduler)
    if checkpoint and checkpoint.exists():
        for part, state in zip(parts, torch.load(checkpoint), strict=True):
            part.load_state_dict(state)
    examples = cases.Examples(name, device, steps - scheduler.last_epoch)
    losses = []
    for batch in DataLoader(examples, case.batch_size, pin_memory=on_gpu):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bf16"):
            if isinstance(batch, dict):
                loss = model(**{k: v.to(device, non_blocking=True) for k, v in batch.items()})[
                    "loss"
                ]
            else:
                inputs, labels = (each.to(device, non_blocking=True) for each in batch)
                loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
        if checkpoint and scheduler.last_epoch % CHECKPOINT_STEPS == 0:
            torch.save([part.state_dict() for part in parts], checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
    print(torch.stack(losses).float().mean().item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for key, kind in {"name": str, "device": str, "steps": int, "log": str, "every": int}.items():
        parser.add_argument(key, type=kind)
    parser.add_argument("--checkpoint", type=Path)
    train(**vars(parser.parse_args()))
