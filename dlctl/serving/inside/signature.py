"""Warms a model up on made-up batches, and learns its inputs and outputs from them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from dlctl.agent.frames import Message
from dlctl.errors import SpecError
from dlctl.model.inference import inputs_of, is_mask
from dlctl.spec.example import Example, TensorSpec

Named = dict[str, torch.Tensor]
_SHORT = 8


def find_signature(
    model: torch.nn.Module, run: Callable[[Named], Named], example: Example, batch_limit: int
) -> Message:
    """Each axis that changes with the inputs is -1. `sample` is a small request that works."""

    def batch(rows: int, longest: float, fill: int) -> Named:
        def tensor(name: str, spec: TensorSpec) -> torch.Tensor:
            shape = [n if isinstance(n, int) else int(min(n.max, longest)) for n in spec.shape]
            value = int(fill or is_mask(name))
            return torch.full([rows, *shape], value, dtype=getattr(torch, spec.dtype))

        whole: Any = (
            {name: tensor(name, spec) for name, spec in example.items()}
            if isinstance(example, dict)
            else [tensor("", spec) for spec in example]
        )
        inputs = inputs_of(model, whole)
        return inputs if isinstance(inputs, dict) else {str(n): x for n, x in enumerate(inputs)}

    endless, fill = float("inf"), 0
    try:
        single = run(batch(1, endless, fill))
    except Exception:
        fill = 1  # an input may be a length
        single = run(batch(1, endless, fill))
    trials = [(batch(1, endless, fill), single)]
    if batch_limit > 1:
        trials.append((full := batch(batch_limit, endless, fill), run(full)))
    whole = trials[-1][1]
    if whole.keys() != single.keys():
        hint = "set `predict` to a function that stacks them, with a row for each input row"
        raise SpecError("the model returns more tensors when it gets more rows", hint)
    has_rows = all(
        single[key].shape[:1] == (1,) and each.shape == (batch_limit, *single[key].shape[1:])
        for key, each in whole.items()
    )
    limits = [n.max for s in _specs(example) for n in s.shape if not isinstance(n, int)]
    if limits:
        with contextlib.suppress(Exception):  # a model may take only some lengths
            trials.append((short := batch(1, min(_SHORT, min(limits) // 2), fill), run(short)))
    largest, smallest = trials[0][0], batch(2, 0, fill)
    sample = min((inputs for inputs, _ in trials), key=lambda x: sum(map(torch.numel, x.values())))
    inputs = [
        _described(key, [largest[key], smallest[key]])
        | {"most": largest[key].shape, "sample": sample[key].shape}
        | {"fill": int(bool(fill) or is_mask(key))}
        for key in largest
    ]
    outputs: list[Message] = [
        _described(key, [each[key] for _, each in trials]) | {"most": single[key].shape}
        for key in single
    ]
    for each in outputs if has_rows else ():
        each["shape"][0] = -1
    return {"inputs": inputs, "outputs": outputs, "has_rows": has_rows}


def _specs(example: Example) -> list[TensorSpec]:
    return list(example.values()) if isinstance(example, dict) else example


def _described(key: str, seen: list[torch.Tensor]) -> Message:
    if seen[0].is_complex():
        hint = "set `predict` to a function that takes and returns real tensors"
        raise SpecError(f"{key} is complex, and the protocol has no such type", hint)
    axes = zip(*(each.shape for each in seen), strict=False)
    shape = [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in axes]
    return {"key": key, "dtype": str(seen[0].dtype).removeprefix("torch."), "shape": shape}
