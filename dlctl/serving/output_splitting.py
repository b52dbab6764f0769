"""Learns for which inputs a batch's outputs can be split into the rows of each request.

One batch cannot prove that. For example, the first axis of an LSTM's state is its layers, and the
number of layers may happen to equal the number of rows. Two batches of different sizes do prove it.
"""

from __future__ import annotations

from typing import NamedTuple

from dlctl.serving.tensors import ModelOutput, batch_key

_MAX_INPUT_KEYS = 10_000


class _Evidence(NamedTuple):
    """What the batches with one input key have shown so far."""

    last_rows: int
    output_key: object
    is_proven: bool
    """Whether two batches of different sizes have given this output key."""


class SplitTracker:
    """Tracks, for each `batch_key` of the inputs, whether the outputs can be split by row."""

    def __init__(self) -> None:
        self._evidence: dict[object, _Evidence | None] = {}
        """An entry is None once a batch has shown that the outputs cannot be split."""

    def is_likely_splittable(self, input_key: object) -> bool:
        """Whether such a batch has run, and all such batches had one output row per input row."""
        return self._evidence.get(input_key) is not None

    def record(self, input_key: object, rows: int, output: ModelOutput) -> bool:
        """Record a batch's output, and return whether it is proven to be splittable."""
        if len(self._evidence) > _MAX_INPUT_KEYS:
            self._evidence.clear()
        output_key = batch_key(output.tensors)
        if input_key in self._evidence:
            before = self._evidence[input_key]
        else:
            before = _Evidence(rows, output_key, False)
        if before is None or before.output_key != output_key or not output.has_rows(rows):
            self._evidence[input_key] = None
            return False
        is_proven = before.is_proven or before.last_rows != rows
        if not before.is_proven:
            self._evidence[input_key] = _Evidence(rows, output_key, is_proven)
        return is_proven
