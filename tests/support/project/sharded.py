"""Models, steps and hooks for the tests of sharding. Odd sizes make the shards uneven."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dlctl


class Block(nn.Module):
    def __init__(self, width, norm=nn.LayerNorm, dropout=0.0):
        super().__init__()
        self.norm, self.drop = norm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(self.norm(hidden)).tanh()))


class Classifier(nn.Module):
    """Classifies sets.points. Its head has fewer rows than some runs have workers."""

    def __init__(self, width=7, **options):
        super().__init__()
        self.stem = nn.Linear(5, width)
        self.blocks = nn.ModuleList(self.block(width, **options) for _ in range(3))
        self.head = nn.Linear(width, 3)
        self.offset = torch.randn(3) / 10  # It is random, and is neither a weight nor a buffer.

    block = Block

    def features(self, points):
        hidden = self.stem(points)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def forward(self, points):
        return self.head(self.features(points)) + self.offset.to(points.device)


def noisy():
    return Classifier(norm=nn.BatchNorm1d, dropout=0.2)


def partly_frozen():
    model = Classifier()
    for frozen in (model.stem, model.blocks[0], model.blocks[1].up):
        frozen.requires_grad_(False)
    return model


class WithTemperature(Classifier):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, points):
        return super().forward(points) * self.temperature.exp()


class _Experts(Block):
    def __init__(self, width):
        super().__init__(width)
        self.rare, self.idle = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, hidden):
        chosen = hidden[:, :1] > 0.6
        return super().forward(hidden + chosen * self.rare(hidden) if chosen.any() else hidden)


class Mixture(Classifier):
    """Each block has one expert that only some batches use, and one that none does."""

    block = _Experts


class Repeated(Classifier):
    """One block runs twice, and the other two share a layer."""

    def __init__(self):
        super().__init__()
        self.blocks[2].up = self.blocks[1].up
        self.blocks.append(self.blocks[0])


class InPlace(nn.Sequential):
    """Its Linear layers return views, which the next layer changes in place."""

    def __init__(self):
        relu = nn.ReLU(inplace=True)
        super().__init__(nn.Linear(5, 7), relu, nn.Linear(7, 7), relu, nn.Linear(7, 3))

    def forward(self, points):
        return super().forward(points[:, None].expand(-1, 2, -1).contiguous()).mean(1)


class FlatteningLstm(nn.LSTM):
    """Moves its weights whenever they are replaced, on a CPU too, as cuDNN does on a GPU."""

    def flatten_parameters(self):
        for weight in self._flat_weights:
            if type(weight) is nn.Parameter:
                weight.data = weight.data.clone()
        super().flatten_parameters()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = FlatteningLstm(1, 5, 2, batch_first=True), nn.Linear(5, 3)

    def forward(self, points):
        return self.head(self.lstm(points[..., None])[0][:, -1])


class Diverging(Classifier):
    """Each worker runs another of the blocks."""

    def features(self, points):
        return self.blocks[int(os.environ["RANK"])](self.stem(points))


class Transformer(nn.Module):
    """Tags sets.sentences. The head is tied to the embedding."""

    def __init__(self, width=12, layers=2, words=7):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width + 1, 0.0, batch_first=True)
            for _ in range(layers)
        )
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden).transpose(1, 2)


def logged(folder):
    """Build a model slowly, and record when."""
    start = time.monotonic()
    time.sleep(0.2)
    Path(folder, os.environ["RANK"]).write_text(json.dumps([start, time.monotonic()]))
    return Classifier()


def step_by_parts(model, batch):
    """Use the model without calling it."""
    assert type(model) is Classifier
    scores = model.features(batch[0]) @ model.head.weight.T + model.head.bias
    return cross_entropy(scores, batch[1]) + model.stem.weight.square().sum() / 100


def step_into_a_block(model, batch):
    return (batch[0] @ model.blocks[0].up.weight[:5]).sum()


def skipping_step(model, batch):
    return None if os.environ["RANK"] == "1" else cross_entropy(model(batch[0]), batch[1])


def overflowing_step(model, batch):
    """Overflow in fp16, in the rows of the head that only the last worker holds."""
    loss = cross_entropy(model(batch[0]), batch[1])
    return loss + 4 * model.head.weight[2, 0].float()


class MovingAverage:
    """Keeps an average of every weight, and ends the run with it."""

    average = None

    def post_update(self, context):
        weights = {name: each.detach() for name, each in context.model.named_parameters()}
        self.average = self.average or {name: each.clone() for name, each in weights.items()}
        for name, each in weights.items():
            self.average[name].lerp_(each, 0.25)

    def on_end(self, context):
        with torch.no_grad():
            for name, each in context.model.named_parameters():
                each.copy_(self.average[name])

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Inspect:
    """Records the model's answer to a fixed input, and how many numbers this worker holds."""

    def on_end(self, context):
        with torch.no_grad():
            scores = context.model(torch.ones(1, 5, device=context.device))
        shards = (each for each in context.model.parameters() if hasattr(each, "to_local"))
        held = sum(each.to_local().numel() for each in shards)
        notes = {"scores": scores.tolist(), "held": held, "class": type(context.model).__name__}
        (context.output_dir / f"diary-{context.rank}.json").write_text(json.dumps(notes))


class InspectAlone:
    def __init__(self, point):
        setattr(self, point, lambda context: context.rank or Inspect().on_end(context))


class Gather:
    """Saves the head's whole weight on each of these workers."""

    def __init__(self, ranks):
        self.ranks = ranks

    def on_end(self, context):
        if context.rank in self.ranks:
            whole = context.model.head.weight.full_tensor()
            (context.output_dir / f"diary-{context.rank}.json").write_text(
                json.dumps(whole.tolist())
            )


def logs_on_the_first_worker():
    class Log:
        def pre_update(self, context):
            context.log(seen=context.step)

        post_update = on_epoch = on_end = pre_update

    return dlctl.Hook() if torch.distributed.get_rank() else Log()


class NotesTemperature:
    def on_end(self, context):
        temperature = context.model.temperature.item()
        (context.output_dir / f"diary-{context.rank}.json").write_text(str(temperature))


class Clamp:
    def post_update(self, context):
        weight = context.model.head.weight
        weight.data = weight.data.clamp(-0.1, 0.1)


class Thaw:
    def on_epoch(self, context):
        if context.epoch == 0:
            block = context.model.blocks[0].requires_grad_(True)
            context.optimizer.add_param_group({"params": list(block.parameters())})


class DamageShard:
    """After step 5, damages the last worker's shard of step 4, and then kills that worker.

    It changes a byte in each of the folders `flip_in`. With none, it deletes the last folder's.
    """

    def __init__(self, folders, flip_in, mark):
        self.folders, self.flip_in, self.mark = folders, flip_in, Path(mark)

    def post_update(self, context):
        if (context.rank, context.step) != (3, 5) or self.mark.exists():
            return
        self.mark.touch()
        pattern = "step-000000004-*/shard-3-of-4"
        while not all(any(Path(each).glob(f"{pattern}.json")) for each in self.folders):
            time.sleep(0.01)
        for folder in self.flip_in:
            [file] = Path(folder).glob(f"{pattern}.safetensors")
            *start, last = file.read_bytes()
            file.write_bytes(bytes([*start, last ^ 1]))
        for file in () if self.flip_in else Path(self.folders[-1]).glob(f"{pattern}.*"):
            file.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
