"""This is the same training as a stock DDP script. It prints the mean loss over all steps."""

import itertools
import os

import models
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(models.build())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scheduler, examples, losses = models.clock(optimizer), models.data(), []
loader = DataLoader(examples, 64, sampler=DistributedSampler(examples, shuffle=False))
for inputs, labels in itertools.islice(loader, int(os.environ["STEPS"])):
    optimizer.zero_grad()
    loss = cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    scheduler.step()
    losses.append(loss.item())
mean = torch.tensor(losses).mean() / dist.get_world_size()
dist.all_reduce(mean)
print(mean.item(), flush=True)
os._exit(0)  # gloo may abort in an orderly exit, and torchrun then waits five minutes
