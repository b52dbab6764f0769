"""This module counts the floating-point operations (FLOPs) of an operator call."""

from __future__ import annotations

import functools
import math

import torch
from torch.utils.flop_counter import flop_registry

from dlctl.memory.ops.signature import OpSignature, map_metas, metas_in


@functools.cache
def flops(signature: OpSignature) -> int:
    """Count matrix products as torch's FlopCounterMode does, and otherwise one for each element."""
    backward = signature.name.endswith("_backward")
    if signature.name.startswith("_scaled_dot_product_"):
        query, key, value = (each.shape for each in signature.inputs[backward : backward + 3])
        forward = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        return forward * 5 // 2 if backward else forward
    if signature.name.startswith("mkldnn_rnn_layer"):
        rows = math.prod(signature.inputs[0].shape[:-1])
        return (
            2
            * rows
            * (signature.inputs[1].elements + signature.inputs[2].elements)
            * (1 + backward)
        )
    if signature.name == "_grouped_mm":
        return 2 * signature.inputs[0].elements * signature.inputs[1].shape[-1]
    formula = flop_registry.get(signature.op.overloadpacket)
    if formula and signature.results is not None:
        args, results = map_metas(
            (signature.args, signature.results), lambda x: torch.Size(x.shape)
        )
        return int(formula(*args, out_val=results))
    return max((meta.elements for meta in metas_in(signature.results)), default=0)
