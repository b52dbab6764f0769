"""Runs a request that has more rows than a batch, in pieces, and joins the pieces' outputs."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from typing import Protocol

from dlctl.errors import InferenceError
from dlctl.serving.tensors import (
    ModelOutput,
    RawTensors,
    batch_key,
    concat_rows,
    count_rows,
    slice_rows,
)

_WINDOW_BATCHES = 64
"""A large request has at most this many batches in the queue at a time."""
_Window = dict[tuple[int, int], asyncio.Future[ModelOutput]]
"""The queued pieces of a large request, by their ranges of rows."""


class Enqueue(Protocol):
    """Puts one piece in the batcher's queue."""

    def __call__(
        self, piece: RawTensors, *, counts_as_request: bool, has_timeout: bool
    ) -> asyncio.Future[ModelOutput]: ...


class LargeRequest:
    """A request that is queued one window of pieces at a time, so that others run in between."""

    def __init__(self, inputs: RawTensors, batch_limit: int, enqueue: Enqueue) -> None:
        self._inputs, self._limit, self._enqueue = inputs, batch_limit, enqueue
        self._rows = count_rows(inputs)

    def start(self) -> asyncio.Task[ModelOutput]:
        """Queue the first window now, and return the task that gives the whole output."""
        window = self._enqueue_window(0, has_timeout=True)
        task = asyncio.create_task(self._run(window))
        task.add_done_callback(lambda _: _cancel(window))
        return task

    def _enqueue_window(self, start: int, *, has_timeout: bool = False) -> _Window:
        limit = self._limit
        stop = min(self._rows, start + _WINDOW_BATCHES * limit)
        # The pieces must differ in size, or their outputs would not prove that they can be joined.
        cuts = sorted({*range(start, stop, limit), stop - (stop % limit == 0), stop})
        return {
            (low, high): self._enqueue(
                slice_rows(self._inputs, low, high),
                counts_as_request=high == stop,
                has_timeout=has_timeout and low == start,
            )
            for low, high in itertools.pairwise(cuts)
        }

    async def _run(self, window: _Window) -> ModelOutput:
        starts = range(0, self._rows, _WINDOW_BATCHES * self._limit)
        pending = deque(starts)
        finished: dict[int, ModelOutput] = {}
        newest_version = 0
        while True:
            try:
                parts = await asyncio.gather(*window.values())
            except BaseException:
                _cancel(window)
                raise
            if (version := max(part.version for part in parts)) > newest_version:
                # One model version must produce all rows, so an older version's rows are run again.
                newest_version, finished, pending = version, {}, deque(starts)
            stale = [
                span
                for span, part in zip(window, parts, strict=True)
                if part.version < newest_version
            ]
            for span in stale:
                piece = slice_rows(self._inputs, *span)
                window[span] = self._enqueue(piece, counts_as_request=False, has_timeout=False)
            if stale:
                continue
            start = next(iter(window))[0]
            finished[start] = self._join(parts, [high - low for low, high in window])
            pending.remove(start)
            if not pending:
                sizes = [min(starts.step, self._rows - start) for start in starts]
                return self._join([finished[start] for start in starts], sizes)
            window = self._enqueue_window(pending[0])

    def _join(self, parts: list[ModelOutput], rows: list[int]) -> ModelOutput:
        """Concatenate the outputs for some pieces. `rows` has the size of each piece."""
        keys, limit = {batch_key(part.tensors) for part in parts}, self._limit
        if len(keys) > 1 or not all(map(ModelOutput.has_rows, parts, rows)):
            problem = f"the request was split at {limit} rows, and its outputs cannot be joined"
            raise InferenceError(problem, f"send {limit} rows at most, or raise the batch limit")
        return parts[0]._replace(tensors=concat_rows([part.tensors for part in parts]))


def _cancel(window: _Window) -> None:
    for future in window.values():
        future.cancel()
