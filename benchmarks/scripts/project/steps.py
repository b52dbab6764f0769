"""This DDP script times its steps: `steps.py WIDTH STEPS STEPS_BETWEEN_SAVES`."""

import json
import os
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn


def cpu_seconds_of_dlctl():
    """Return the CPU time of the watcher's thread, the wrapper, the fork server and the agent."""
    watchers = [each.ident for each in threading.enumerate() if each.name == "dlctl-watcher"]
    in_script = sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in watchers)
    return in_script + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().parents()[:3])


width, steps, steps_between_saves = map(int, sys.argv[1:])
torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, width)
for step in range(-20, steps):
    if step == 0:
        began, cpu_before = time.perf_counter(), cpu_seconds_of_dlctl()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if steps_between_saves and step % steps_between_saves == 0 and dist.get_rank() == 0:
        os.makedirs(f"saved/step-{step}")
        torch.save(model.state_dict(), f"saved/step-{step}/model.pt")
        torch.save(optimizer.state_dict(), f"saved/step-{step}/optimizer.pt")
figures = {"seconds": time.perf_counter() - began}
figures[f"cpu/{dist.get_rank()}"] = cpu_seconds_of_dlctl() - cpu_before
with open(os.environ["DLCTL_METRICS"], "a") as file:
    print(json.dumps(figures), file=file)
dist.destroy_process_group()
