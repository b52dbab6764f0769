"""Models and step functions for tests."""

import itertools
import os
import signal
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def mlp(hidden=8):
    return nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3))


def noisy():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 3))


def half_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


class Branching(nn.Module):
    """The layer `rare` is used for only some examples, and the layer `idle` for none."""

    def __init__(self):
        super().__init__()
        self.main, self.rare, self.idle = nn.Linear(5, 3), nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, points):
        scores, chosen = self.main(points), points[:, :1] > 1.2
        return scores + chosen * self.rare(points) if chosen.any() else scores


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Bilinear(5, 5, 3)

    def forward(self, left, right):
        return self.both(left, right)


class Tagger(nn.Module):
    """A model whose embedding and head share one weight, unless the embedding is sparse."""

    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 6, sparse=sparse), nn.Linear(6, 7)
        if not sparse:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh()).transpose(1, 2)


class NextToken(Tagger):
    """Takes a mapping and shifts its own labels, as Hugging Face's language models do."""

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).transpose(1, 2)
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def masked_step(model, batch):
    assert type(model) is Tagger
    tokens, tags = batch
    losses = cross_entropy(model(tokens), tags, reduction="none")[tags != -100]
    return {"loss": losses.mean(), "weight": len(losses), "tag": tags[tags != -100].float().mean()}


def plain_step(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def dtype_step(model, batch):
    scores = model(batch[0])
    return {"loss": cross_entropy(scores, batch[1]), "bits": torch.finfo(scores.dtype).bits}


def compiling_step(model, batch):
    seen = []
    hook = model[0].register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    # Graphs are captured as ever; building C++ from them is torch's part, and takes a minute.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        loss = plain_step(model, batch)
    hook.remove()
    return {"loss": loss, "compiled": float(seen[0])}


def float_step(model, batch):
    return plain_step(model, batch).item()


def flat_loss(scores, tags):
    return cross_entropy(scores.transpose(1, 2).flatten(0, 1), tags.flatten(), ignore_index=0)


def class_weighted():
    return nn.CrossEntropyLoss(weight=torch.tensor([0.1, 1.0, 5.0]))


def two_rates(model):
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
    return torch.optim.SGD(groups, lr=0.2)


def decay(optimizer, total_steps):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_steps)


def in_order(outputs, targets):
    """A metric that no sum over batches could give."""
    return (outputs.flatten(1)[:, 0] * torch.arange(len(targets))).median()


def padding(outputs, targets):
    return (targets == -100).sum()


def slow_step(rank="0", seconds=0.05, evaluating=False):
    def step(model, batch):
        if model.training != evaluating and os.environ.get("RANK") == rank:
            time.sleep(seconds)
        return plain_step(model, batch)

    return step


def nan_gradient_step(model, batch):
    """The loss is finite on every worker, and rank 1's gradient is not."""
    nothing = (model[0].bias - model[0].bias).abs().sqrt().sum()
    return plain_step(model, batch) + (nothing if os.environ["RANK"] == "1" else 0)


def by_rank():
    return mlp(8 + int(os.environ["RANK"]))


def normalised():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))


class Counter(nn.Module):
    """With Total and SGD at rate 1, each weight counts how often its example was trained on."""

    def __init__(self, count=37):
        super().__init__()
        self.even, self.odd = (nn.Parameter(torch.zeros((count + n) // 2)) for n in (1, 0))

    def forward(self, points):
        index = (points[:, 0] * 64).round().long()
        return -torch.cat(
            [self.even[index[index % 2 == 0] // 2], self.odd[index[index % 2 == 1] // 2]]
        )


class RunningMinimum(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("minimum", torch.tensor(torch.inf))

    def forward(self, points):
        self.minimum = torch.minimum(self.minimum, points.min())
        return super().forward(points)


class Drifting(nn.Module):
    """Has two weights with constant gradients, of which one is 50 times the other."""

    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        return (self.position * torch.tensor([1, 0.02])).expand(len(inputs), 2)


class Total:
    reduction = "sum"

    def __call__(self, outputs, targets):
        return outputs.sum()


def faulty_step(do, rank, call, mark):
    """Make a step that sends its process a signal, unless the `mark` file shows that it has."""
    calls = itertools.count(1)

    def step(model, batch):
        loss = plain_step(model, batch)
        if next(calls) == call and os.environ["RANK"] == str(rank) and not os.path.exists(mark):
            os.mkdir(mark)
            os.kill(os.getpid(), getattr(signal, do))
        return loss

    return step


def slow_at_first(seconds):
    """In the first step and the first evaluation, rank 1 keeps its CPU busy that long."""
    modes = {True, False}

    def step(model, batch):
        end = time.monotonic() + seconds * (model.training in modes and os.environ["RANK"] == "1")
        modes.discard(model.training)
        while time.monotonic() < end:
            pass
        return plain_step(model, batch)

    return step


class WithObserverBuffers(nn.Module):
    """A model whose buffers start out infinite and empty, like a quantization observer's."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.register_buffer("lowest", torch.tensor(float("inf")))
        self.register_buffer("last", torch.empty(0))

    def forward(self, points):
        self.lowest, self.last = torch.minimum(self.lowest, points.min()), points[0].clone()
        return self.inner(points)


class WithHistory(nn.Module):
    """The model `mlp` with buffers that get a row for each batch, and one that keeps its shape."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("sizes", torch.empty(0, dtype=torch.int64))
        self.register_buffer("latest", torch.zeros(5))

    def forward(self, points):
        self.history = torch.cat([self.history, points[:1, 1]])
        self.sizes = torch.cat([self.sizes, torch.tensor([len(points)])])
        self.latest = points[0].clone()
        return self.inner(points)


class WithBatchShapedBuffer(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("batch", torch.empty(0))

    def forward(self, points):
        self.batch = points.clone()
        return super().forward(points)


class InHalfPrecision(nn.Sequential):
    """The model `normalised` with fp16 or bf16 weights and buffers."""

    def __init__(self, dtype):
        super().__init__(*normalised())
        self.to(getattr(torch, dtype))

    def forward(self, points):
        return super().forward(points.to(self[0].weight.dtype)).float()


class WarmingUp(torch.optim.SGD):
    """Counts its steps in its groups, as Prodigy and schedule-free optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__([{"params": parameters, "count": 0}], lr)

    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        for parameter in (each for each in group["params"] if each.grad is not None):
            parameter.grad *= min(1, group["count"] / 8)
        super().step()


class WithPenalty(NextToken):
    def forward(self, input_ids, labels):
        result = super().forward(input_ids, labels)
        return result | {"loss": result["loss"] + 0 * result["logits"].sum()}


class LossWithTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, scores, labels):
        return cross_entropy(scores / self.temperature, labels)


def summed_squares(scores, labels):
    return nn.functional.mse_loss(scores[:, 0], labels.float(), reduction="sum")


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        total = tensor.clone()
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context, gradient):
        return _SumOverWorkers.forward(context, gradient)


class Talkative(nn.Sequential):
    """The model `mlp` with a collective in both passes, like SyncBatchNorm's. Values are equal."""

    def __init__(self):
        super().__init__(*mlp())

    def forward(self, points):
        scores = super().forward(points)
        return scores + 0 * _SumOverWorkers.apply(scores.mean(0))


def divides_by_its_count(model, batch):
    tokens, tags = batch
    losses = (model(tokens)[:, 0] - tags).square() * (tags != -100)
    count = (tags != -100).sum()
    return {"loss": losses.sum() / count, "weight": count}


def many_buffers(layers=40):
    return nn.Sequential(nn.Linear(5, 3), *(nn.BatchNorm1d(3, affine=False) for _ in range(layers)))


class WithExtraState(nn.Linear):
    """This layer has extra state, of which one tensor belongs on the CPU."""

    def __init__(self):
        super().__init__(5, 3)
        self.state = {}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class WithBallast(nn.Module):
    """The model `noisy` with a frozen weight of any size, to make its checkpoints large."""

    def __init__(self, count):
        super().__init__()
        self.inner = noisy()
        self.ballast = nn.Parameter(torch.randn(count), requires_grad=False)

    def forward(self, points):
        return self.inner(points) + self.ballast[-1]
