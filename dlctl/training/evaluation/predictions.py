"""Gathers the outputs and targets of the full evaluation set, for the user's metrics."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dlctl.distributed.collectives import gather_bytes
from dlctl.errors import TrainingError
from dlctl.model.batches import map_tensors, tensors_in
from dlctl.model.loss_normalization import IGNORE_INDEX
from dlctl.model.trees import map_leaves


class Predictions:
    """One worker's outputs and targets, which are kept on the CPU until they are gathered."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._structure: tuple[Any, Any] | None = None
        self._batches = 0

    def add(self, outputs: Any, targets: Any) -> None:
        pair = (_only_tensors(outputs, "outputs"), _only_tensors(targets, "targets"))
        self._structure = self._structure or map_tensors(pair, lambda _: torch.empty(0))
        for leaf, tensor in enumerate(tensors_in(pair)):
            copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._tensors[f"{self._batches}/{leaf}"] = copy
        self._batches += 1

    def gather(self) -> tuple[Any, Any] | None:
        """Return all outputs and targets in data order on rank 0, else None. It is a collective."""
        columns: dict[int, list[tuple[int, int, Tensor]]] = defaultdict(list)
        for rank, data in enumerate(gather_bytes(safetensors.torch.save(self._tensors))):
            for name, tensor in safetensors.torch.load(data).items():
                batch, leaf = map(int, name.split("/"))
                columns[leaf].append((batch, rank, tensor))
        if not columns:
            return None
        if self._structure is None:
            raise TrainingError("metrics need the first worker to have evaluation examples")
        ordered = (
            [tensor for _, _, tensor in sorted(columns[leaf], key=lambda row: row[:2])]
            for leaf in sorted(columns)
        )
        outputs_like, targets_like = self._structure
        outputs = map_tensors(outputs_like, lambda _: _concatenate(next(ordered), 0))
        targets = map_tensors(targets_like, lambda _: _concatenate(next(ordered), IGNORE_INDEX))
        return outputs, targets


def _only_tensors(value: Any, what: str) -> Any:
    """Check that `value` holds nothing but tensors and None, and turn its mappings into dicts."""

    def checked(leaf: Any) -> Tensor | None:
        if leaf is None or isinstance(leaf, Tensor):
            return leaf
        raise TrainingError(
            f"metrics take tensors, and the {what} hold a {type(leaf).__name__}",
            "have `step` return the `outputs` and `targets` that they should get",
        )

    return map_leaves(value, checked, lambda node: isinstance(node, deque), plain_dicts=True)


def _concatenate(parts: list[Tensor], filler: int) -> Tensor:
    """Concatenate the batches, and pad those with shorter sequences to the longest."""
    parts = [torch.atleast_1d(part) for part in parts]
    if parts[0].dtype in (torch.bfloat16, torch.float16):
        parts = [part.float() for part in parts]  # NumPy has no bfloat16.
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    widest = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
    filler = filler if parts[0].is_signed() else 0
    joined, start = parts[0].new_full([sum(map(len, parts)), *widest], filler), 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined
