"""Learns for which inputs a model's outputs can be cut into each request's own rows.

One answer cannot show that: an LSTM's state has its layers first, and they may be as many as the
rows. Two answers to different counts of rows can.
"""

from __future__ import annotations

from dlctl.serving.tensors import ModelOutput, batch_key

_MOST_KINDS = 10_000


class Separability:
    def __init__(self) -> None:
        self._seen: dict[object, tuple[int, object, bool] | None] = {}
        """Rows, the outputs' kind, and whether other rows gave that too. None if it did not."""

    def is_likely(self, kind: object) -> bool:
        return self._seen.get(kind) is not None

    def note(self, kind: object, rows: int, answer: ModelOutput) -> bool:
        """Whether this answer is known to have a row for each of its rows."""
        if len(self._seen) > _MOST_KINDS:
            self._seen.clear()
        outputs = batch_key(answer.outputs)
        seen = self._seen.get(kind, (rows, outputs, False))
        if seen is None or seen[1] != outputs or not answer.has_rows(rows):
            self._seen[kind] = None
            return False
        is_shown = seen[2] or seen[0] != rows
        self._seen[kind] = rows, outputs, is_shown
        return is_shown
