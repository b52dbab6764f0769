"""This is a hand-written training loop, with DDP or FSDP2."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--loaders", type=int, default=0)
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()
width, local_rank = options.width, int(os.environ["LOCAL_RANK"])

device = torch.device("cuda", local_rank) if options.gpu else torch.device("cpu")
if options.gpu:
    assert torch.cuda.is_available()
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    dist.init_process_group("gloo")
torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True) for _ in range(3)]
model = nn.Sequential(nn.Embedding(500, width), *blocks, nn.Linear(width, 500))
if options.fsdp:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
else:
    ids = [local_rank] if options.gpu else None
    model = nn.parallel.DistributedDataParallel(model.to(device), ids)
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randint(500, (4096, 65)))
loader = DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=options.loaders)
for step, (tokens,) in zip(range(options.steps), loader, strict=False):
    tokens = tokens.to(device)
    with torch.autocast("cuda", torch.bfloat16, enabled=options.gpu):
        scores = model(tokens[:, :-1]).flatten(0, 1)
        loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item(), (scores.argmax(1) == tokens[:, 1:].flatten()).sum().item())
dist.destroy_process_group()
