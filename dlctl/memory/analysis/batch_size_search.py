"""This module searches for the largest batch size that fits."""

from __future__ import annotations

from collections.abc import Callable

_MOST_TRACES = 14
_LARGEST = 1 << 24


def largest_batch(excess: Callable[[int], float], start: int, limit: int | None = None) -> int:
    """Return the largest batch size that fits, or 0 if none does.

    `excess` gives the bytes over the budget at a batch size, and each call costs a trace. The peak
    is the maximum of many linear functions of the batch size, so a line through two sizes only
    suggests the next size to try. The size that is returned has been traced.
    """
    limit = limit or _LARGEST
    seen = {start: excess(start), start + 1: excess(start + 1)}
    newest = [start, start + 1]
    while True:
        too_large = min((size for size, over in seen.items() if over > 0), default=limit + 1)
        fitting = max((size for size in seen if size < too_large), default=0)
        if too_large - fitting <= 1 or (len(seen) >= _MOST_TRACES and fitting):
            return fitting
        one, other = newest[-2:]
        slope = (seen[other] - seen[one]) / (other - one)
        guess = int(other - seen[other] / slope) if slope > 0 else None
        if too_large > limit:
            guess = min(guess or limit, 64 * fitting)
        elif guess is None or (fitting and not fitting <= guess <= too_large):
            guess = (fitting + too_large) // 2 if fitting else 1
        guess = min(max(guess, fitting + 1), too_large - 1)
        seen[guess] = excess(guess)
        newest.append(guess)
