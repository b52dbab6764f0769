"""Streaming averaging as one plain PyTorch process, written from docs/strategies.md."""

import copy

import torch
from torch.optim import Adam
from torch.utils.data import DataLoader

from tests.support.reference import classify


def compressed(delta, compression):
    if compression in ("none", "bf16"):
        return delta.bfloat16().float() if compression == "bf16" else delta.clone()
    largest, blocks = {"int8": 127, "int4": 7}[compression], []
    for block in delta.flatten().split(64):
        scale = (block.abs().max() / largest).clamp(min=1e-30).bfloat16().float()
        blocks.append((block / scale).round().clamp(-largest, largest) * scale)
    return torch.cat(blocks).view_as(delta)


class StreamingSimulation:
    """`hosts` lists the workers that count as one sender. Each worker has batches of 4."""

    def __init__(self, build, hosts, strategy, optimizer=Adam):
        torch.manual_seed(0)
        self.shared, self.hosts = build(), hosts
        self.settings = {"fragments": 1, "overlap": 0, "compression": "none"} | strategy
        self.models = [copy.deepcopy(self.shared) for host in hosts for _ in host]
        self.optimizers = [optimizer(model.parameters(), lr=0.01) for model in self.models]
        self.parameters = dict(self.shared.named_parameters())
        self.velocity = dict.fromkeys(self.parameters, 0)
        self.fragments = [[] for _ in range(self.settings["fragments"])]
        for name in sorted(self.parameters, key=lambda name: -self.parameters[name].numel()):
            lightest = min(self.fragments, key=lambda f: sum(self.parameters[n].numel() for n in f))
            lightest.append(name)
        self.buffers = [n for n, each in self.shared.named_buffers() if each.is_floating_point()]

    def train(self, data, epochs=2, eval_every=None):
        batches, workers, step = list(DataLoader(data, 4)), len(self.models), 0
        for _ in range(epochs):
            steps = [batches[start : start + workers] for start in range(0, len(batches), workers)]
            while steps:
                limit = eval_every - step % eval_every if eval_every else None
                taken = self.train_to_merge(steps, limit)
                steps, step = steps[taken:], step + taken
        return self.shared

    def train_to_merge(self, steps, limit):
        length, count = self.settings["averaging_frequency"], len(self.fragments)
        turns = {(number + 1) * length // count % length: number for number in range(count)}
        self.examples = torch.zeros(count + 1, len(self.models))
        clock, arrival, sent, is_last = 0, None, None, False
        while True:
            for rank, batch in enumerate(steps[clock] if clock < len(steps) else []):
                self.optimizers[rank].zero_grad()
                classify(self.models[rank], batch).backward()
                self.optimizers[rank].step()
                self.examples[:, rank] += len(batch[1])
            clock += 1
            if clock == limit:
                break
            if (number := turns.get(clock % length)) is not None:
                buffers = self.buffers if number == count - 1 and clock > length // count else []
                sent = self.send(number, self.fragments[number] + buffers)
                arrival, is_last = clock + self.settings["overlap"], clock > len(steps)
            if clock == arrival:
                sent = self.apply(sent)
                if is_last:
                    break
        self.apply(sent)
        self.merge()
        return min(clock, len(steps))

    @torch.no_grad()
    def send(self, number, names):
        examples, sent = self.examples[number].clone(), {}
        self.examples[number] = 0
        for name in names if examples.any() else ():
            tensors, deltas = [model.state_dict()[name] for model in self.models], []
            for host in self.hosts:
                if len(host) > 1 and examples[host].any():
                    mean = sum(
                        tensors[r].float() * (examples[r] / examples[host].sum()) for r in host
                    )
                    for rank in host:
                        tensors[rank].copy_(mean)
                kind = self.settings["compression"] if name in self.parameters else "none"
                delta = tensors[host[0]].float() - self.shared.state_dict()[name]
                deltas.append(compressed(delta, kind))
            sent[name] = deltas, [examples[host].sum() / examples.sum() for host in self.hosts]
        return sent

    @torch.no_grad()
    def apply(self, sent):
        for name, (deltas, shares) in (sent or {}).items():
            update = sum(delta * share for delta, share in zip(deltas, shares, strict=True))
            if (outer := self.settings.get("outer")) and name in self.parameters:
                self.velocity[name] = outer["momentum"] * self.velocity[name] + update
                update = outer["lr"] * (update + outer["momentum"] * self.velocity[name])
            self.shared.state_dict()[name].add_(update)
            for host, delta in zip(self.hosts, deltas, strict=True):
                for rank in host:
                    self.models[rank].state_dict()[name].add_(update - delta)

    @torch.no_grad()
    def merge(self):
        for number, names in enumerate(self.fragments):
            self.apply(self.send(number, names))
        shares = self.examples[-1] / self.examples[-1].sum()
        for name, buffer in self.shared.named_buffers():
            own = [model.state_dict()[name] for model in self.models]
            mean = sum(each.float() * share for each, share in zip(own, shares, strict=True))
            buffer.copy_(mean if name in self.buffers else own[shares.argmax()])
        for model in self.models:
            model.load_state_dict(self.shared.state_dict())
