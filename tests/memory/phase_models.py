"""These models and data sets have memory that one plain training step does not show."""

import itertools

import torch
import torch.distributed as dist
from torch import nn


def filters():
    return nn.Sequential(nn.Conv2d(1, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 1, 3, padding=1))


def pictures(side, count=8):
    return [(torch.ones(1, side, side), torch.ones(1, side, side))] * count


def wide(width=2048):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width))


def rows(count=16):
    return [(torch.full((64,), n / count), n % 2) for n in range(count)]


def absent():
    raise FileNotFoundError("only the hosts have this")


def mean_output(outputs, targets):
    return outputs.mean()


def pretrained(path):
    """Return a frozen layer with weights from a file, and a small head to train."""
    body = nn.Linear(64, 1 << 16, bias=False)
    body.load_state_dict(torch.load(path))
    return nn.Sequential(body.requires_grad_(False), nn.AdaptiveAvgPool1d(2), nn.Linear(2, 2))


class WithCollective(nn.Linear):
    """This layer runs one kind of collective, and repeats its output once for each worker."""

    def __init__(self, collective):
        super().__init__(64, 256)
        self.collective = collective

    def forward(self, x):
        local, workers = super().forward(x), dist.get_world_size()
        copy = local.detach().clone()
        match self.collective:
            case "all_gather":
                dist.all_gather([torch.empty_like(copy) for _ in range(workers)], copy)
            case "all_gather_into_tensor":
                dist.all_gather_into_tensor(copy.new_empty(workers * len(copy), 256), copy)
            case "reduce_scatter_tensor":
                dist.reduce_scatter_tensor(copy, copy.repeat(workers, 1))
            case "all_to_all_single":
                dist.all_to_all_single(torch.empty_like(copy), copy)
            case "all_gather_object":
                lengths = [None] * workers
                dist.all_gather_object(lengths, 1)
                workers = sum(lengths)
            case "all_reduce":
                count = torch.ones((), dtype=torch.int64)
                dist.all_reduce(copy, async_op=True).wait()
                dist.all_reduce(count)
                workers = int(count)
            case "subgroup":
                dist.broadcast(copy, 0, group=dist.new_group([0, 1]))
                dist.barrier()
        return local.repeat(1, workers)


def normalised(synchronised):
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 2))
    return nn.SyncBatchNorm.convert_sync_batchnorm(model) if synchronised else model


def damaged_rows():
    return [None if n % 3 == 0 else row for n, row in enumerate(rows())]


def drop_damaged(examples):
    examples = [each for each in examples if each is not None]
    return torch.utils.data.default_collate(examples) if examples else None


def drop_batch_with_zeros(examples):
    return drop_damaged(examples) if all(x.any() for x, _ in examples) else None


def plain_step(model, batch):
    return None if batch is None else nn.functional.cross_entropy(model(batch[0]), batch[1])


def skip_zeros(model, batch):
    return plain_step(model, batch) if batch[0].any(1).all() else None


_calls = itertools.count()


def skip_two_of_three(model, batch):
    return None if next(_calls) % 3 else plain_step(model, batch)


def skip_all(model, batch):
    return None
