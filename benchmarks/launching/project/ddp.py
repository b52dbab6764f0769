"""This is one training step, as a stock DDP script and as a run file. Each logs when it ends."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn


def note_step():
    with open(os.environ["STEPS"], "a") as file:
        print(time.time(), file=file)


def build():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def data():
    return torch.utils.data.TensorDataset(torch.randn(64, 784), torch.randint(10, (64,)))


class Noting:
    def post_update(self, context):
        note_step()


def train():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(build())
    optimizer = torch.optim.AdamW(model.parameters())
    nn.functional.cross_entropy(model(torch.randn(32, 784)), torch.randint(10, (32,))).backward()
    optimizer.step()
    note_step()
    dist.barrier()


if __name__ == "__main__":
    train()
    dist.destroy_process_group()
    os._exit(0)  # torch sometimes aborts while Python shuts down, under any launcher
