"""These training runs have a GPU memory that other people measured and published.

GPT-2: peak allocated on an A100, from erees.dev/transformer-memory.
BERT: nvidia-smi on a V100, from the transformers 4.27 guide "Efficient Training on a Single GPU".
"""

import functools
import math

import torch
from torch import nn
from torch.nn import functional

MIB = 1 << 20


class Block(nn.Module):
    """A GPT-2 block with no biases or dropout, and with unfused attention."""

    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )
        self.register_buffer("allowed", torch.ones(length, length).tril())

    def attention(self, x):
        parts = self.attend(x).chunk(3, 2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        scores = query @ key.transpose(2, 3) / math.sqrt(key.shape[-1])
        scores = scores.masked_fill(self.allowed == 0, -math.inf).softmax(-1)
        return self.project((scores @ value).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Gpt2(nn.Module):
    def __init__(self, words=50304, width=768, length=1024):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, 12, length) for _ in range(12)))
        self.norm = nn.LayerNorm(width, bias=False)

    def forward(self, tokens, labels):
        states = self.norm(self.blocks(self.words(tokens) + self.places.weight))
        logits = functional.linear(states, self.words.weight)
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def bert_large(keeps_gradients=True):
    """The guide dates from torch 1, whose zero_grad filled gradients and did not free them."""
    import transformers

    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = transformers.BertConfig(intermediate_size=4096, attn_implementation="eager", **sizes)
    model = transformers.BertForSequenceClassification(config)
    if keeps_gradients:
        model.zero_grad = functools.partial(model.zero_grad, set_to_none=False)
    return model


def ids(*shape):
    return {"shape": list(shape), "dtype": "int64"}


GPT2 = {
    "model": "tests.memory.published_runs:Gpt2",
    "example": {"tokens": ids(1024), "labels": ids(1024)},
    "optimizer": {"args": {"fused": True}},
    "training": {"batch_size": 12, "precision": "bf16"},
}
BERT = {
    "model": "tests.memory.published_runs:bert_large",
    "example": {"input_ids": ids(512), "labels": ids()},
    # That version's Trainer had an AdamW of its own, which updates one tensor at a time.
    "optimizer": {"args": {"foreach": False}},
}
ACCUMULATING = {**BERT, "training": {"batch_size": 1, "accumulate": 4}}


def allocated(report):
    return report.peak_bytes


def in_nvidia_smi(report):
    """The GPU was not full, so the allocator kept all of its cache."""
    return report.required_bytes + report.reclaimable_bytes


PUBLISHED = [
    ("GPT-2, 12 × 1,024, bf16", GPT2, allocated, 21.898 * 1024),
    ("BERT-large, 4 × 512", {**BERT, "training": {"batch_size": 4}}, in_nvidia_smi, 14949),
    ("  batch 1, accumulating", ACCUMULATING, in_nvidia_smi, 8681),
    ("  and recomputing", {**ACCUMULATING, "cache": {"default": "none"}}, in_nvidia_smi, 6775),
]
