"""The arithmetic that a kernel does."""

from __future__ import annotations

import functools
import math

import torch
from torch.utils.flop_counter import flop_registry

from dlctl.memory.ops.signature import OpSignature, map_metas, metas_in


@functools.cache
def flops(kernel: OpSignature) -> int:
    """Products as torch's FlopCounterMode counts them; otherwise one for each element."""
    backward = kernel.name.endswith("_backward")
    if kernel.name.startswith("_scaled_dot_product_"):
        query, key, value = (each.shape for each in kernel.inputs[backward : backward + 3])
        forward = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        return forward * 5 // 2 if backward else forward
    if kernel.name.startswith("mkldnn_rnn_layer"):
        rows = math.prod(kernel.inputs[0].shape[:-1])
        return 2 * rows * (kernel.inputs[1].elements + kernel.inputs[2].elements) * (1 + backward)
    if kernel.name == "_grouped_mm":
        return 2 * kernel.inputs[0].elements * kernel.inputs[1].shape[-1]
    formula = flop_registry.get(kernel.op.overloadpacket)
    if formula and kernel.results is not None:
        args, results = map_metas((kernel.args, kernel.results), lambda x: torch.Size(x.shape))
        return int(formula(*args, out_val=results))
    return max((layout.elements for layout in metas_in(kernel.results)), default=0)
