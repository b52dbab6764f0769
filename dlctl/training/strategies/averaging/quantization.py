"""Turns a tensor into the bytes that are sent between hosts, and back.

int8 and int4 are block-wise absmax quantization: each block of numbers is sent as one bf16 scale
and an integer for each number.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlctl.spec.run.strategy import BLOCK_SIZE, Compression

_LARGEST_CODE = {"int8": 127, "int4": 7}
_ALIGNMENT = 16
_SMALLEST_SCALE = 1e-30


def encoded_size(like: Tensor, compression: Compression) -> int:
    """Return the bytes that `encode` writes. They are padded, so that any dtype can follow."""
    count, dtype = _real_layout(like)
    if compression in _LARGEST_CODE:
        size = math.ceil(count / BLOCK_SIZE) * (2 + _bytes_of_codes(compression))
    else:
        size = count * (2 if compression == "bf16" else dtype.itemsize)
    return size + -size % _ALIGNMENT


def encode(tensor: Tensor, compression: Compression, out: Tensor) -> None:
    """Write a tensor of fp32 or wider into the bytes `out`, which may be on another device."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if compression not in _LARGEST_CODE:
        dtype = torch.bfloat16 if compression == "bf16" else flat.dtype
        out.view(dtype)[: len(flat)].copy_(flat)
        return
    largest = _LARGEST_CODE[compression]
    if missing := -len(flat) % BLOCK_SIZE:
        flat = pad(flat, (0, missing))
    blocks = flat.view(-1, BLOCK_SIZE)
    scales = blocks.abs().amax(1, keepdim=True).div_(largest).clamp_(_SMALLEST_SCALE).bfloat16()
    # A scale may have been rounded down, and a code would then be one too large.
    codes = blocks.div(scales).round_().clamp_(-largest, largest).to(torch.int8)
    if compression == "int4":
        low, high = codes.view(2, -1)
        codes = (high << 4) | (low & 15)
    out_scales, out_codes = _split(out, len(blocks), compression)
    out_scales.copy_(scales)
    out_codes.copy_(codes.view(-1))


def decode(data: Tensor, compression: Compression, like: Tensor) -> Tensor:
    """Return a new tensor of fp32 or wider, with the shape and the device of `like`."""
    data, (count, dtype) = data.to(like.device), _real_layout(like)
    if compression in _LARGEST_CODE:
        scales, codes = _split(data, math.ceil(count / BLOCK_SIZE), compression)
        if compression == "int4":
            codes = torch.cat([codes << 4, codes]) >> 4
        flat = codes.view(-1, BLOCK_SIZE).to(dtype).mul_(scales.to(dtype)).view(-1)[:count]
    else:
        sent = data.view(torch.bfloat16 if compression == "bf16" else dtype)
        flat = sent[:count].to(dtype, copy=True)
    return (torch.view_as_complex(flat.view(-1, 2)) if like.is_complex() else flat).view(like.shape)


def _real_layout(like: Tensor) -> tuple[int, torch.dtype]:
    """Return how many real numbers a tensor has, and the dtype in which they are summed."""
    dtype = torch.promote_types(like.dtype, torch.float32).to_real()
    return like.numel() * (2 if like.is_complex() else 1), dtype


def _bytes_of_codes(compression: Compression) -> int:
    return BLOCK_SIZE // 2 if compression == "int4" else BLOCK_SIZE


def _split(data: Tensor, blocks: int, compression: Compression) -> tuple[Tensor, Tensor]:
    scales, codes = data[: 2 * blocks], data[2 * blocks :][: blocks * _bytes_of_codes(compression)]
    return scales.view(torch.bfloat16).view(-1, 1), codes.view(torch.int8)
