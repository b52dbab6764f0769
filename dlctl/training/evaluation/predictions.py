"""Outputs and targets of the whole evaluation set, brought together for the user's metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dlctl.distributed.collectives import gather_bytes
from dlctl.errors import TrainingError
from dlctl.model.batches import map_tensors, tensors_in
from dlctl.model.loss_normalization import IGNORE_INDEX


class Predictions:
    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._form: tuple[Any, Any] | None = None
        self._batches = 0

    def add(self, outputs: Any, targets: Any) -> None:
        pair = (_only_tensors(outputs, "outputs"), _only_tensors(targets, "targets"))
        self._form = self._form or map_tensors(pair, lambda _: torch.empty(0))
        for place, tensor in enumerate(tensors_in(pair)):
            copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._tensors[f"{self._batches}/{place}"] = copy
        self._batches += 1

    def at_first_worker(self) -> tuple[Any, Any] | None:
        """A collective. Rank 0 gets them in the data set's order, and the others None."""
        columns: dict[int, list[tuple[int, int, Tensor]]] = defaultdict(list)
        for rank, data in enumerate(gather_bytes(safetensors.torch.save(self._tensors))):
            for name, tensor in safetensors.torch.load(data).items():
                batch, place = map(int, name.split("/"))
                columns[place].append((batch, rank, tensor))
        if not columns:
            return None
        if self._form is None:
            raise TrainingError("metrics need the first worker to have evaluation examples")
        ordered = (
            [tensor for _, _, tensor in sorted(columns[place], key=lambda row: row[:2])]
            for place in sorted(columns)
        )
        outputs = map_tensors(self._form[0], lambda _: _join(next(ordered), 0))
        return outputs, map_tensors(self._form[1], lambda _: _join(next(ordered), IGNORE_INDEX))


def _only_tensors(value: Any, what: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _only_tensors(item, what) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_only_tensors(item, what) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if value is None or isinstance(value, Tensor):
        return value
    raise TrainingError(
        f"metrics take tensors, and the {what} hold a {type(value).__name__}",
        "have `step` return the `outputs` and `targets` that they should get",
    )


def _join(parts: list[Tensor], filler: int) -> Tensor:
    """End to end, with batches of differing lengths padded to the longest."""
    parts = [torch.atleast_1d(part) for part in parts]
    if parts[0].dtype in (torch.bfloat16, torch.float16):
        parts = [part.float() for part in parts]  # numpy has no bfloat16
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    widest = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
    filler = filler if parts[0].is_signed() else 0
    joined, start = parts[0].new_full([sum(map(len, parts)), *widest], filler), 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined
