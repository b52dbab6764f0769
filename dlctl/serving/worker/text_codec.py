"""Converts a model's text inputs and outputs, which are lists of strings nested like a tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dlctl.serving.tensors import RawTensor
from dlctl.spec.run.example import TEXT


def text_from_raw(raw: RawTensor) -> list[Any]:
    return np.array([each.decode() for each in raw.texts], object).reshape(raw.shape).tolist()


def text_to_raw(text: np.ndarray) -> RawTensor:
    items = [x if isinstance(x, bytes) else x.encode(errors="replace") for x in text.flat]
    return RawTensor(TEXT, text.shape, b"", items)


def find_text(result: Any, tensors: Collection[str], name: str = "") -> dict[str, np.ndarray]:
    """Return the text outputs in a model's result, by name.

    `tensors` has the names of the tensor outputs. In a tuple, text is numbered after the tensors.
    """
    if (text := _as_text(result)) is not None:
        return {name or "output_0": text}
    if not isinstance(result, Mapping | type) and dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    found: dict[str, np.ndarray] = {}
    if isinstance(result, Mapping):
        for key, item in result.items():
            found |= find_text(item, tensors, f"{name}.{key}" if name else str(key))
    elif isinstance(result, list | tuple) and not name:
        first = len({each.partition(".")[0] for each in tensors})
        for item in result:
            if (text := _as_text(item)) is not None:
                found[f"output_{first + len(found)}"] = text
    return found


def _as_text(value: Any) -> np.ndarray | None:
    if not isinstance(value, str | bytes) and _holds_only_text(value):
        array = np.array(value, object)
        if array.ndim and all(isinstance(each, str | bytes) for each in array.flat):  # not ragged
            return array
    return None


def _holds_only_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU" and _holds_only_text(value.tolist())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_only_text, value))
    return isinstance(value, str | bytes)
