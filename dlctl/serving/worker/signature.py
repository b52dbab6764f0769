"""Warms a model up on made-up batches, and learns its inputs and outputs from them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dlctl.errors import SpecError
from dlctl.model.inference import inference_inputs, is_mask
from dlctl.protocol.frames import JsonObject
from dlctl.serving.worker.index_check import IndexingOnCpuFirst
from dlctl.spec.run.example import TEXT, Example, TensorSpec, VaryingAxis, sample_text

Named = dict[str, Any]
"""Tensors by name. Text is nested lists on its way in, and a numpy array on its way out."""
_SHORT = 8


def find_signature(
    model: torch.nn.Module, run: Callable[[Named], Named], example: Example, batch_limit: int
) -> JsonObject:
    """Each axis that changes with the inputs is -1. `sample` is a small request that works."""
    example = _with_free_token_axis(model, run, example)
    batch = functools.partial(_batch, model, example)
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
    for key in [key for key, each in (single | whole).items() if not torch.is_tensor(each)]:
        # Text that does not go by rows, such as a list of class names, is no output.
        if (len(single.get(key, ())), len(whole.get(key, ()))) != (1, batch_limit):
            single.pop(key, None)
            whole.pop(key, None)
    if not single:
        hint = "return a list with one string for each input row"
        raise SpecError("the model returns no tensor, and its text does not go by rows", hint)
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
    sample = min(
        (inputs for inputs, _ in trials),
        key=lambda x: sum(math.prod(_shape(each)) for each in x.values()),
    )
    inputs = [
        _described(key, [largest[key], smallest[key]])
        | {"most": _shape(largest[key]), "sample": _shape(sample[key])}
        | {"fill": int(bool(fill) or is_mask(key))}
        for key in largest
    ]
    outputs: list[JsonObject] = [
        _described(key, [each[key] for _, each in trials if key in each])
        | {"most": single[key].shape}
        for key in single
    ]
    for each in outputs if has_rows else ():
        each["shape"][0] = -1
    return {"inputs": inputs, "outputs": outputs, "has_rows": has_rows}


def _batch(model: torch.nn.Module, example: Example, rows: int, longest: float, fill: int) -> Named:
    """Make up a batch whose varying axes are at most `longest`."""

    def made_up(name: str, spec: TensorSpec) -> Any:
        shape = [n if isinstance(n, int) else int(min(n.max, longest)) for n in spec.shape]
        if spec.dtype == TEXT:
            return sample_text([rows, *shape])
        value = int(fill or is_mask(name))
        return torch.full([rows, *shape], value, dtype=getattr(torch, spec.dtype))

    inputs = inference_inputs(model, _map_specs(example, made_up))
    return inputs if isinstance(inputs, dict) else {str(n): x for n, x in enumerate(inputs)}


def _with_free_token_axis(
    model: torch.nn.Module, run: Callable[[Named], Named], example: Example
) -> Example:
    """Let the length of token ids vary if the model allows it, though training had only one."""
    if any(isinstance(n, VaryingAxis) for spec in _specs(example) for n in spec.shape):
        return example
    inputs = _batch(model, example, 1, 0, 0).values()
    is_tokens = all(
        torch.is_tensor(x) and x.ndim == 2 and not x.is_floating_point() for x in inputs
    )
    if not (is_tokens and any(isinstance(each, torch.nn.Embedding) for each in model.modules())):
        return example

    def freed(name: str, spec: TensorSpec) -> TensorSpec:
        if len(spec.shape) != 1 or spec.largest_shape[0] < 2:
            return spec
        return TensorSpec(shape=[VaryingAxis(max=spec.largest_shape[0])], dtype=spec.dtype)

    free = _map_specs(example, freed)
    try:
        with IndexingOnCpuFirst():
            run(_batch(model, free, 1, max(1, max(x.shape[1] for x in inputs) // 2), 0))
    except Exception:
        return example
    return free


def _specs(example: Example) -> list[TensorSpec]:
    return list(example.values()) if isinstance(example, dict) else example


def _map_specs(example: Example, function: Callable[[str, TensorSpec], Any]) -> Any:
    if isinstance(example, dict):
        return {name: function(name, spec) for name, spec in example.items()}
    return [function("", spec) for spec in example]


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if torch.is_tensor(value) else np.shape(value)


def _described(key: str, seen: list[Any]) -> JsonObject:
    dtype = str(seen[0].dtype).removeprefix("torch.") if torch.is_tensor(seen[0]) else TEXT
    if dtype.startswith("complex"):
        hint = "set `predict` to a function that takes and returns real tensors"
        raise SpecError(f"{key} is complex, and the protocol has no such type", hint)
    axes = zip(*map(_shape, seen), strict=False)
    shape = [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in axes]
    return {"key": key, "dtype": dtype, "shape": shape}
