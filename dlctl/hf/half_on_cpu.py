"""Makes half-precision linear layers usable on a CPU that has no instructions for them.

There, torch's backward pass takes about 60 times as long as in float32. The weights stay in half
precision, and each layer's are widened only while it runs.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlctl import torch_compat


def widen_slow_layers(model: nn.Module) -> None:
    """Make half-precision linear layers compute in float32, if this CPU is slow at their dtype."""
    halves = (torch.bfloat16, torch.float16)
    slow = [dtype for dtype in halves if not torch_compat.cpu_multiplies_quickly(dtype)]
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype in slow:
            vars(layer)["forward"] = functools.partial(_forward, layer)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.dtype != layer.weight.dtype:  # Autocast has its own rules.
        return functional.linear(inputs, layer.weight, layer.bias)
    return _WidenedLinear.apply(inputs, layer.weight, layer.bias)


class _WidenedLinear(torch.autograd.Function):
    """This is `linear` in float32. Autograd alone would keep every widened weight alive."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        wide_bias = None if bias is None else bias.float()
        with torch.autocast("cpu", enabled=False):
            return functional.linear(inputs.float(), weight.float(), wide_bias).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wide = context.saved_tensors, gradients[0].float()
        rows, needs = wide.reshape(-1, weight.shape[0]), context.needs_input_grad
        return (
            (wide @ weight.float()).to(weight.dtype) if needs[0] else None,
            (rows.T @ inputs.float().reshape(-1, weight.shape[1])).to(weight.dtype)
            if needs[1]
            else None,
            rows.sum(0).to(weight.dtype) if needs[2] else None,
        )
