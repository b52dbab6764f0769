"""Transformers of well-known sizes, written out because the transformers package is too large."""

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


def _encoder(width: int, depth: int, **options: object) -> nn.Module:
    shape = (width, width // HEAD_WIDTH, 4 * width)
    layers = [
        nn.TransformerEncoderLayer(*shape, activation="gelu", batch_first=True, **options)
        for _ in range(depth)
    ]
    return nn.Sequential(*layers)


class Bert(nn.Module):
    """A text classifier with dropout."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(512, width)
        self.encoder, self.head = _encoder(width, depth), nn.Linear(width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        return self.head(self.encoder(states)[:, 0])


class Vit(nn.Module):
    """A vision transformer on patches of 16 × 16."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, width, 16, 16), nn.Embedding(196, width)
        self.encoder = _encoder(width, depth, dropout=0.0, norm_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        states = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.encoder(states + self.places.weight[: states.shape[1]]).mean(1))


class Translator(nn.Module):
    """An encoder-decoder with a causal mask."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        shape = (width, width // HEAD_WIDTH, depth, depth, 4 * width)
        self.transformer = nn.Transformer(*shape, batch_first=True)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(labels.shape[1], labels.device)
        source, target = self.words(tokens), self.words(labels.roll(1, 1))
        logits = self.head(self.transformer(source, target, tgt_mask=mask, tgt_is_causal=True))
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class LlamaBlock(nn.Module):
    """RMSNorm, rotary positions, two query heads for each key head, and SwiGLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.attend = nn.Linear(width, 2 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        width = x.shape[2]
        parts = self.attend(self.norms[0](x)).split([width, width // 2, width // 2], 2)
        query, key, value = (part.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            _rotated(query, angles), _rotated(key, angles), value, is_causal=True, enable_gqa=True
        )
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        gate, values = self.up(self.norms[1](x)).chunk(2, 2)
        return x + self.down(functional.silu(gate) * values)


def _rotated(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, 3)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], 3)


class Llama(nn.Module):
    """A decoder of Llama's design."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(LlamaBlock(width) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, words, bias=False)
        self.register_buffer("rates", 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        states = self.words(tokens)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.rates
        for block in self.blocks:
            states = block(states, angles)
        logits = self.head(self.norm(states))
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}
