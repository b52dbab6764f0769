"""Warms a model up on synthetic batches, and infers its inputs and outputs from them."""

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
from dlctl.protocol.serving import InputSignature, ModelSignature, TensorSignature
from dlctl.serving.worker.embedding_index_check import IndexingOnCpuFirst
from dlctl.spec.run.example import TEXT, Example, TensorSpec, VaryingAxis, sample_text

NamedValues = dict[str, Any]
"""Tensors by name. A text input is nested lists of strings, and a text output is a numpy array."""
Forward = Callable[[NamedValues], NamedValues]
_SHORT_LENGTH = 8


def infer_signature(
    model: torch.nn.Module, forward: Forward, example: Example, batch_limit: int
) -> ModelSignature:
    """Run the model on one row, on a full batch and on a short row, and compare the shapes."""
    example = _with_varying_token_axis(model, forward, example)
    make_batch = functools.partial(_synthetic_batch, model, example)
    fill = 0
    try:
        row_outputs = forward(make_batch(1, math.inf, fill))
    except Exception:
        fill = 1  # an input may be a length, which cannot be 0
        row_outputs = forward(make_batch(1, math.inf, fill))
    longest_row = make_batch(1, math.inf, fill)
    trials = [(longest_row, row_outputs)]
    if batch_limit > 1:
        full_batch = make_batch(batch_limit, math.inf, fill)
        trials.append((full_batch, forward(full_batch)))
    batch_outputs = trials[-1][1]
    _drop_text_without_rows(row_outputs, batch_outputs, batch_limit)
    if not row_outputs:
        hint = "return a list with one string for each input row"
        raise SpecError("the model returns no tensor, and no text with an item for each row", hint)
    if batch_outputs.keys() != row_outputs.keys():
        hint = "set `predict` to a function that stacks them, with a row for each input row"
        raise SpecError("the model returns more tensors when it gets more rows", hint)
    has_rows = all(
        row_outputs[key].shape[:1] == (1,)
        and value.shape == (batch_limit, *row_outputs[key].shape[1:])
        for key, value in batch_outputs.items()
    )
    max_lengths = [n.max for spec in _specs(example) for n in spec.shape if not isinstance(n, int)]
    if max_lengths:
        with contextlib.suppress(Exception):  # a model may accept only some lengths
            short_row = make_batch(1, min(_SHORT_LENGTH, min(max_lengths) // 2), fill)
            trials.append((short_row, forward(short_row)))

    # This batch is never run. It differs from the longest row in every axis that may vary.
    empty_rows = make_batch(2, 0, fill)
    sample = min((inputs for inputs, _ in trials), key=_count_values)
    inputs = [
        InputSignature(
            **_tensor_signature(key, [longest_row[key], empty_rows[key]]),
            sample_shape=_shape(sample[key]),
            sample_value=int(bool(fill) or is_mask(key)),
        )
        for key in longest_row
    ]
    outputs = [
        _tensor_signature(key, [values[key] for _, values in trials if key in values])
        for key in row_outputs
    ]
    for output in outputs if has_rows else ():
        output["shape"][0] = -1
    return {"inputs": inputs, "outputs": outputs, "has_rows": has_rows}


def _drop_text_without_rows(one_row: NamedValues, batch: NamedValues, batch_rows: int) -> None:
    """Remove text outputs that lack one item for each row, such as a list of class names."""
    for key in [key for key, value in (one_row | batch).items() if not torch.is_tensor(value)]:
        if (len(one_row.get(key, ())), len(batch.get(key, ()))) != (1, batch_rows):
            one_row.pop(key, None)
            batch.pop(key, None)


def _synthetic_batch(
    model: torch.nn.Module, example: Example, rows: int, max_length: float, fill: int
) -> NamedValues:
    """Make a batch that is filled with `fill`, and whose varying axes are at most `max_length`."""

    def make_input(name: str, spec: TensorSpec) -> Any:
        shape = [n if isinstance(n, int) else int(min(n.max, max_length)) for n in spec.shape]
        if spec.dtype == TEXT:
            return sample_text([rows, *shape])
        value = int(fill or is_mask(name))
        return torch.full([rows, *shape], value, dtype=getattr(torch, spec.dtype))

    inputs = inference_inputs(model, _map_specs(example, make_input))
    return inputs if isinstance(inputs, dict) else {str(n): x for n, x in enumerate(inputs)}


def _with_varying_token_axis(model: torch.nn.Module, forward: Forward, example: Example) -> Example:
    """Let the length of token ids vary if the model allows it, though training had one length."""
    if any(isinstance(n, VaryingAxis) for spec in _specs(example) for n in spec.shape):
        return example
    inputs = _synthetic_batch(model, example, 1, 0, 0).values()
    is_tokens = all(
        torch.is_tensor(x) and x.ndim == 2 and not x.is_floating_point() for x in inputs
    )
    if not (is_tokens and any(isinstance(each, torch.nn.Embedding) for each in model.modules())):
        return example

    def make_varying(name: str, spec: TensorSpec) -> TensorSpec:
        if len(spec.shape) != 1 or spec.largest_shape[0] < 2:
            return spec
        return TensorSpec(shape=[VaryingAxis(max=spec.largest_shape[0])], dtype=spec.dtype)

    varying = _map_specs(example, make_varying)
    try:
        with IndexingOnCpuFirst():
            half_length = max(1, max(x.shape[1] for x in inputs) // 2)
            forward(_synthetic_batch(model, varying, 1, half_length, 0))
    except Exception:
        return example
    return varying


def _specs(example: Example) -> list[TensorSpec]:
    return list(example.values()) if isinstance(example, dict) else example


def _map_specs(example: Example, function: Callable[[str, TensorSpec], Any]) -> Any:
    if isinstance(example, dict):
        return {name: function(name, spec) for name, spec in example.items()}
    return [function("", spec) for spec in example]


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if torch.is_tensor(value) else np.shape(value)


def _count_values(batch: NamedValues) -> int:
    return sum(math.prod(_shape(value)) for value in batch.values())


def _tensor_signature(key: str, values: list[Any]) -> TensorSignature:
    """Describe a tensor from its values in several batches. The first is from the longest row."""
    first = values[0]
    dtype = str(first.dtype).removeprefix("torch.") if torch.is_tensor(first) else TEXT
    if dtype.startswith("complex"):
        hint = "set `predict` to a function that takes and returns real tensors"
        raise SpecError(f"{key} is complex, and the protocol has no such type", hint)
    axes = zip(*map(_shape, values), strict=False)
    shape = [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in axes]
    return {"key": key, "dtype": dtype, "shape": shape, "max_shape": _shape(first)}
