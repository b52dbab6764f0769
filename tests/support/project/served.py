"""Models that misbehave on certain inputs, for tests of serving."""

import os
import secrets
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

RAISE, EXIT, HANG, SLOW = 1001.0, 1002.0, 1003.0, 1004.0
HOLDS = range(2**20, 2**24)
"""A row that starts with one of these makes its `hold_file`, and waits until that is removed."""


def hold_file(order):
    return Path(tempfile.gettempdir(), f"dlctl-test-hold-{int(order)}")


def new_hold():
    """Return an order that no other test uses, and its file."""
    order = secrets.choice(HOLDS)
    return order, hold_file(order)


class Moody(nn.Linear):
    """A model that reports which process ran each row, and in how large a batch."""

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, rows):
        if rows.shape[0] and not self.training:
            orders = rows[:, 0].tolist()
            if RAISE in orders:
                raise ValueError("the kettle is empty")
            if EXIT in orders:
                os._exit(3)
            if HOLDS.start <= orders[0] < HOLDS.stop:
                (file := hold_file(orders[0])).touch()
                while file.exists():
                    time.sleep(0.005)
            time.sleep(99 * (HANG in orders) + 0.6 * (SLOW in orders))
        return super().forward(rows)


class Lookups(Moody):
    """Column 1 is an index into an embedding, and column 2 one that dlctl cannot check."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 5)

    def forward(self, rows):
        if self.training:
            return super().forward(rows + self.words.weight[0])
        token, position = rows[:, 1].long(), rows[:, 2].long()
        found = self.words(token) + self.words.weight.index_select(0, position)
        return super().forward(torch.cat([rows[:, :1], found[:, 1:]], 1))


def lookup(order=0.0, token=1, position=2):
    return torch.tensor([[order, token, position, 0, 0]])


def with_facts(model, rows):
    facts = {"pid": os.getpid(), "batch": len(rows)}
    return {"scores": model(rows), "none": None} | {
        name: torch.full([len(rows)], value) for name, value in facts.items()
    }


def rows(order=0.0, count=1):
    values = torch.randn(count, 5)
    values[:, 0] = order or values[:, 0]
    return values


def tiny_bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    return BertForMaskedLM(BertConfig(vocab_size=7, num_hidden_layers=1, **sizes))


class Tokens(nn.Module):
    """A sequence model that takes 3 to 40 tokens. It dies on 50, and raises on a 6 at the start."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(7, 4), nn.Embedding(40, 4)
        self.mix = nn.Conv1d(4, 3, kernel_size=3)

    def forward(self, tokens):
        if tokens.shape[1] == 50:
            os._exit(3)
        if not self.training and 6 in tokens[:, 0].tolist():
            raise ValueError("no sentence starts so")
        hidden = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.mix(hidden.transpose(1, 2)).mean(2)


def eight_tokens():
    return torch.utils.data.TensorDataset(torch.arange(64).view(8, 8) % 6, torch.arange(8) % 3)


def with_batch_size(model, tokens):
    return {"scores": model(tokens), "batch": torch.full([len(tokens)], len(tokens))}


def chatty(model, rows):
    """Prints 10 MiB if a row starts with -1001."""
    if -1001 in rows[:, 0].tolist():
        print(("x" * 16383 + "\n") * 640 + "that is all", flush=True)
    return model(rows)
