"""This is a typical torchrun script. It saves after each step, and resumes from its save."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--raise-at", type=int)
parser.add_argument("--linger", action="store_true")
options = parser.parse_args()

dist.init_process_group("gloo")
rank, saved = dist.get_rank(), Path("saved/state.pt")
torch.manual_seed(0)
model, first = nn.Linear(3, 1), 0
if saved.exists():
    first, weights = torch.load(saved)
    model.load_state_dict(weights)
print("from step", first)
saved.parent.mkdir(exist_ok=True)
facts = {"variables": dict(os.environ), "dlctl": [name for name in sys.modules if "dlctl" in name]}
Path(f"saved/rank-{rank}.json").write_text(json.dumps(facts))

parallel, optimizer = (
    nn.parallel.DistributedDataParallel(model),
    torch.optim.SGD(model.parameters(), 0.1),
)
for step in range(first, options.steps):
    parallel(torch.full((2, 3), float(step + rank))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save((step + 1, model.state_dict()), saved)
    dist.barrier()
    if (step + 1, rank) == (options.raise_at, 1):
        raise ValueError("the kettle is empty")
print("trained")
while options.linger and not first:
    dist.barrier()
    time.sleep(0.05)
dist.destroy_process_group()
