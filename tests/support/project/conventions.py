"""Data sets, models, optimizers and schedulers that rely on other trainers' conventions."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, default_collate


def rows(count=16):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return list(zip(inputs, inputs[:, :3].argmax(1), strict=True))


def with_unreadable_rows():
    return [None if 8 <= number < 12 else row for number, row in enumerate(rows())]


def readable(examples):
    examples = [each for each in examples if each is not None]
    return default_collate(examples) if examples else None


def step_that_skips(model, batch):
    return None if batch is None else cross_entropy(model(batch[0]), batch[1])


def step_that_forgets(model, batch):
    step_that_skips(model, batch)


class ByEpoch(Dataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return rows(32)[16 * (self.epoch or 0) + index]


class SizedStream(IterableDataset):
    def __len__(self):
        return 16

    def __iter__(self):
        return iter(rows())


class Augmented(Dataset):
    def __init__(self, own_generator=False):
        self.generator = torch.Generator() if own_generator else None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        point, label = rows()[index]
        rarely = 1 if self.generator else torch.rand(()) > 0.999
        return point + rarely * torch.rand(5, generator=self.generator), label


def with_spare_columns():
    return [{"points": point, "label": label, "id": "a"} for point, label in rows()]


class ReturnsATuple(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, points, labels):
        logits = super().forward(points)
        return cross_entropy(logits, labels), logits


class Reentrant(nn.Module):
    """One block is used twice, and only inside reentrant checkpoints."""

    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, points):
        hidden = self.first(points)
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True).tanh()
        return self.last(hidden)


class Lomo(torch.optim.SGD):
    def fused_backward(self, loss, lr):
        pass


class CountsUpdates:
    """A scheduler with the methods of timm's schedulers."""

    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self, epoch, metric=None):
        self.group["lr"] = 1 / (10 + epoch)

    def step_update(self, num_updates):
        self.group["lr"] = 1 / (100 + num_updates)


class FollowsAMetric(CountsUpdates):
    def step(self, metrics):
        self.group["lr"] = metrics / 10


class NeedsMore(CountsUpdates):
    def step(self, progress):
        pass


class Scripted:
    """This hook logs the given scores, one for each evaluation."""

    def __init__(self, scores):
        self.scores = scores

    def on_eval(self, context):
        context.log(score=self.scores[context.step - 1])


def hugging_faces_linear(optimizer, num_warmup_steps, num_training_steps):
    """Imitate the signature of transformers' schedules, which take long to import."""

    def factor(step):
        decay = (num_training_steps - step) / (num_training_steps - num_warmup_steps)
        return min(step / num_warmup_steps, decay)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


class Resampled(ByEpoch):
    def set_epoch(self, epoch):
        self.chosen = torch.randint(32, (16,))

    def __getitem__(self, index):
        return rows(32)[getattr(self, "chosen", range(16))[index]]


class ScoresOnRankZero(Scripted):
    def on_eval(self, context):
        if context.rank == 0:
            super().on_eval(context)


class KeepsAGenerator:
    def __init__(self):
        self.generator, self.counts = torch.Generator(), [torch.zeros(1), torch.zeros(1).long()]

    def on_end(self, context):
        torch.save(self.counts, context.output_dir / "counts.pt")

    def state_dict(self):
        return {"counts": self.counts, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.counts = state["counts"]
        self.generator.set_state(state["generator"])


class LogsGroups:
    def on_end(self, context):
        groups = context.optimizer.param_groups
        context.log(count=groups[-1].get("k", 0), rate=groups[-1]["lr"], groups=len(groups))


class Sam(torch.optim.SGD):
    def second_step(self):
        pass
