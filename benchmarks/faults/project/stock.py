"""This is a stock elastic DDP script, which saves on its own host every 100 steps."""

import itertools
import os
from datetime import timedelta
from pathlib import Path

import parts
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

seconds = os.environ.get("GROUP_TIMEOUT")
dist.init_process_group("gloo", timeout=timedelta(seconds=float(seconds)) if seconds else None)
torch.set_num_threads(1)
model, (inputs, labels) = parts.model(), parts.data().tensors
optimizer, start = torch.optim.AdamW(model.parameters()), 0
if (saved := Path(os.environ["CHECKPOINT"])).exists():
    weights, state, start = torch.load(saved)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
trained = torch.nn.parallel.DistributedDataParallel(model)
for step in itertools.count(start + 1):
    chosen = torch.randint(len(labels), (64,))
    optimizer.zero_grad()
    cross_entropy(trained(inputs[chosen]), labels[chosen]).backward()
    optimizer.step()
    parts.note(dist.get_rank(), step)
    if step % 100 == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), step], f"{saved}.partial")
        os.replace(f"{saved}.partial", saved)
