"""Models that misbehave on certain inputs, for tests of serving."""

import os
import time

import torch
from torch import nn

RAISE, EXIT, HANG, SLOW = 1001.0, 1002.0, 1003.0, 1004.0


class Moody(nn.Linear):
    """It says which process ran each row, and in how large a batch."""

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, rows):
        if rows.shape[0] and not self.training:
            orders = rows[:, 0].tolist()
            if RAISE in orders:
                raise ValueError("the kettle is empty")
            if EXIT in orders:
                os._exit(3)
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
