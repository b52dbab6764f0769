"""Where a task's time goes: always in sums, and with `stats` also span by span."""

from __future__ import annotations

import time
from collections import defaultdict

# A long run's spans would fill the disk: after the first, some are kept every few seconds.
_FIRST_SPANS = 20_000
_LATER_SPANS, _LATER_SECONDS = 100, 10


class Timeline:
    """The task is always in one kind of span, or in none while it sets up."""

    def __init__(self, keep_spans: bool = False) -> None:
        self.kind: str | None = None
        self.seconds: dict[str, float] = defaultdict(float)
        self.phase = "setup"
        self.longest: dict[str, float] = {}
        """The longest span of own work, in each phase that has been gone through once."""
        self.longest_work = self.longest_wait = 0.0
        self.moved = self._since = time.monotonic()
        self._longest_now = 0.0
        self._keep_spans = keep_spans
        self._spans: list[list[tuple[str, float, float]]] = []
        self._room, self._refilled = _FIRST_SPANS, self._since
        self._exchange: list[tuple[str, float, float]] = []

    def enter(self, kind: str | None) -> float:
        """Returns the length of the span that this ends."""
        start, self._since = self._since, time.monotonic()
        ended, self.kind = self.kind, kind
        self.move(ended in ("communication", "waiting"))
        if ended:
            self.seconds[ended] += self._since - start
            span = [(ended, start, self._since)]
            if ended == "communication":
                self._exchange = span
            if self._keep_spans:
                self._keep(span)
        return self._since - start

    def move(self, was_waiting: bool = False) -> None:
        """The task is not stuck."""
        before, self.moved = self.moved, time.monotonic()
        if self.phase == "setup":
            return
        if was_waiting:
            self.longest_wait = max(self.longest_wait, self.moved - before)
        else:
            self._longest_now = max(self._longest_now, self.moved - before)
            self.longest_work = max(self.longest_work, self._longest_now)

    def begin(self, phase: str) -> None:
        """A step, an evaluation, the end of an epoch or of the run: each has a pace of its own."""
        self.move(self.kind in ("communication", "waiting"))
        if self.phase in ("evaluation", "epoch", "round"):
            self.went_through()
        self.phase, self._longest_now = phase, 0

    def went_through(self) -> None:
        known = self.longest.get(self.phase)
        # Compiling makes a first step slow, and may do so again for a batch of another size.
        is_first_step = known is None and self.phase == "step"
        latest = self._longest_now / (5 if is_first_step else 1)
        self.longest[self.phase], self._longest_now = max(known or 0, latest), 0

    def communicated_only(self, seconds: float) -> None:
        """Count all but the end of the open communication span as compute.

        The host gets through the backward pass before a GPU does, and then waits for both.
        """
        start, end = self._since, time.monotonic() - seconds
        if end > start:
            self.seconds["compute"] += end - start
            self._since = end
            if self._keep_spans:
                self._keep([("compute", start, end)])

    def waited(self, seconds: float) -> None:
        """So much of the last finished communication was spent waiting for others."""
        if self._exchange and seconds > 0:
            _, start, end = self._exchange[0]
            turn = min(start + seconds, end)
            self.seconds["communication"] -= turn - start
            self.seconds["waiting"] += turn - start
            self._exchange[:] = [("waiting", start, turn), ("communication", turn, end)]
        self._exchange = []

    def take_spans(self) -> list[list[str | float]]:
        """Kind, start and length, on this host's monotonic clock. Each is given once."""
        unsettled = self._exchange if self.kind else None
        taken = [span for span in self._spans if span is not unsettled]
        self._spans = [span for span in self._spans if span is unsettled]
        parts = (part for span in taken for part in span)
        return [[kind, round(start, 6), round(end - start, 6)] for kind, start, end in parts]

    def _keep(self, span: list[tuple[str, float, float]]) -> None:
        if not self._room and self._since - self._refilled > _LATER_SECONDS:
            self._room, self._refilled = _LATER_SPANS, self._since
        if self._room:
            self._room -= 1
            self._spans.append(span)
