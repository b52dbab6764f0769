"""Measures where a task's time goes: always as totals, and with `stats` also span by span."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Literal

SpanKind = Literal["data", "compute", "communication", "waiting", "evaluation", "checkpoint"]
Phase = Literal["setup", "step", "round", "evaluation", "epoch", "end"]
_Span = list[tuple[str, float, float]]
"""A span's parts, each as its kind, start and end. Only a span that was split has two parts."""

# A long run's spans would fill the disk. After the first ones, a few are kept every few seconds.
_INITIAL_SPANS = 20_000
_REFILL_SPANS, _REFILL_SECONDS = 100, 10


class Timeline:
    """Accounts for a task's time, and records when the task last made progress.

    The task is always in one kind of span, except during set-up. It is also in one phase. Each
    phase has its own pace, so the supervisor judges a hang by the longest work in that phase.
    """

    def __init__(self, keep_spans: bool = False) -> None:
        self.kind: SpanKind | None = None
        self.seconds: dict[str, float] = defaultdict(float)
        """The total time in each kind of span."""
        self.phase: Phase = "setup"
        self.longest_by_phase: dict[str, float] = {}
        """The longest stretch of local work in each phase that has been completed once."""
        self.longest_work = self.longest_wait = 0.0
        self.last_progress = self._span_start = time.monotonic()
        self._longest_in_phase = 0.0
        self._keep_spans = keep_spans
        self._spans: list[_Span] = []
        self._spans_left, self._refilled_at = _INITIAL_SPANS, self._span_start
        self._last_communication: _Span = []

    def enter(self, kind: SpanKind | None) -> float:
        """Begin a span of this kind, and return the length of the span that this ends."""
        start, self._span_start = self._span_start, time.monotonic()
        ended, self.kind = self.kind, kind
        self.mark_progress(ended in ("communication", "waiting"))
        if ended:
            self.seconds[ended] += self._span_start - start
            span: _Span = [(ended, start, self._span_start)]
            if ended == "communication":
                self._last_communication = span
            if self._keep_spans:
                self._keep(span)
        return self._span_start - start

    def mark_progress(self, was_waiting: bool = False) -> None:
        """Record that the task is not stuck."""
        before, self.last_progress = self.last_progress, time.monotonic()
        if self.phase == "setup":
            return
        if was_waiting:
            self.longest_wait = max(self.longest_wait, self.last_progress - before)
        else:
            self._longest_in_phase = max(self._longest_in_phase, self.last_progress - before)
            self.longest_work = max(self.longest_work, self._longest_in_phase)

    def begin_phase(self, phase: Phase) -> None:
        self.mark_progress(self.kind in ("communication", "waiting"))
        if self.phase in ("evaluation", "epoch", "round"):
            self.complete_phase()
        self.phase, self._longest_in_phase = phase, 0

    def complete_phase(self) -> None:
        """Record the pace of the pass through the current phase that has just ended."""
        known = self.longest_by_phase.get(self.phase)
        # Compilation makes the first step slow, so only a fifth of it counts. Some of it must,
        # because a batch of another size may be compiled again.
        is_first_step = known is None and self.phase == "step"
        latest = self._longest_in_phase / (5 if is_first_step else 1)
        self.longest_by_phase[self.phase], self._longest_in_phase = max(known or 0, latest), 0

    def trim_communication(self, seconds: float) -> None:
        """Keep only the last `seconds` of the open communication span. The rest is compute.

        The host finishes queueing the backward pass long before a GPU has run it, and then waits
        for the backward pass and the all-reduce together.
        """
        start, end = self._span_start, time.monotonic() - seconds
        if end > start:
            self.seconds["compute"] += end - start
            self._span_start = end
            if self._keep_spans:
                self._keep([("compute", start, end)])

    def count_as_waiting(self, seconds: float) -> None:
        """Count the first `seconds` of the last finished communication as waiting for peers."""
        if self._last_communication and seconds > 0:
            _, start, end = self._last_communication[0]
            split = min(start + seconds, end)
            self.seconds["communication"] -= split - start
            self.seconds["waiting"] += split - start
            self._last_communication[:] = [("waiting", start, split), ("communication", split, end)]
        self._last_communication = []

    def take_spans(self) -> list[tuple[str, float, float]]:
        """Remove and return the finished spans, as kind, start and length on the monotonic clock.

        The last communication span stays behind while `count_as_waiting` may still split it.
        """
        pending = self._last_communication if self.kind else None
        taken = [span for span in self._spans if span is not pending]
        self._spans = [span for span in self._spans if span is pending]
        parts = (part for span in taken for part in span)
        return [(kind, round(start, 6), round(end - start, 6)) for kind, start, end in parts]

    def _keep(self, span: _Span) -> None:
        if not self._spans_left and self._span_start - self._refilled_at > _REFILL_SECONDS:
            self._spans_left, self._refilled_at = _REFILL_SPANS, self._span_start
        if self._spans_left:
            self._spans_left -= 1
            self._spans.append(span)
