"""A small transformer that predicts the next byte of the language reference in Python itself."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

LENGTH, HELD_OUT, STRIDE = 64, 10, 16


class LanguageModel(nn.Module):
    def __init__(self, width=96, depth=2):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for each in self.bytes, self.positions:
            nn.init.normal_(each.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.bytes(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def loss(scores, targets):
    return cross_entropy(scores.flatten(0, 1), targets.flatten())


def rows(held_out):
    # Topics overlap, and a repeated paragraph would leak from training into evaluation.
    paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
    chosen = [each for n, each in enumerate(paragraphs) if (n % HELD_OUT == 0) == held_out]
    text = torch.tensor(list("\n\n".join(chosen).encode()))
    windows = text.unfold(0, LENGTH + 1, LENGTH if held_out else STRIDE)
    return TensorDataset(windows[:, :-1], windows[:, 1:])
