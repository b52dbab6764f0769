"""This is the same training as a hand-written FSDP2 script, or as one plain process.

Its argument is the mesh's shape, like `2 2`. Without torchrun, it is the number of workers whose
batches the process takes together, and the weights are saved.
"""

import itertools
import os
import sys

import models
import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

torch.set_num_threads(1)
torch.manual_seed(0)
shape, is_sharded = tuple(map(int, sys.argv[1:])), "WORLD_SIZE" in os.environ
model, examples = models.Transformer(), models.data()
if is_sharded:
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    sampler = DistributedSampler(examples, shuffle=False)
    loader = DataLoader(examples, models.BATCH_SIZE, sampler=sampler)
else:
    os.environ["RANK"] = "0"
    loader = DataLoader(examples, models.BATCH_SIZE * shape[0])
optimizer = models.optimizer(model.parameters())
scheduler = models.clock(optimizer)
for inputs, labels in itertools.islice(loader, int(os.environ["STEPS"])):
    optimizer.zero_grad()
    cross_entropy(model(inputs), labels).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    scheduler.step()
if is_sharded:
    torch.distributed.barrier()
else:
    save_file(model.state_dict(), "plain.safetensors")
os._exit(0)  # gloo may abort in an orderly exit, and torchrun then waits five minutes
