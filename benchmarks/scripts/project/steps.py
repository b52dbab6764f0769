"""This DDP script times its steps: `steps.py WIDTH STEPS STEPS_BETWEEN_SAVES`."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

width, steps, steps_between_saves = map(int, sys.argv[1:])
torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, width)
for step in range(-20, steps):
    if step == 0:
        began = time.perf_counter()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if steps_between_saves and step % steps_between_saves == 0 and dist.get_rank() == 0:
        os.makedirs(f"saved/step-{step}")
        torch.save(model.state_dict(), f"saved/step-{step}/model.pt")
        torch.save(optimizer.state_dict(), f"saved/step-{step}/optimizer.pt")
with open(os.environ["DLCTL_METRICS"], "a") as file:
    print(json.dumps({"seconds": time.perf_counter() - began}), file=file)
dist.destroy_process_group()
