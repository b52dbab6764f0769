"""Limits on the memory that requests and replies take together."""

from __future__ import annotations

from dlctl.errors import UnavailableError
from dlctl.spec.units import format_size

UNCOUNTED_BYTES = 1 << 16
"""Bodies up to this size are not counted, so that large ones cannot lock small ones out."""
_LEAST_TOTAL_BYTES = 64 << 20


class ByteBudget:
    """A number of bytes that all bodies of one kind share."""

    def __init__(self, what: str, limit: int) -> None:
        self._what, self._limit = what, max(limit, _LEAST_TOTAL_BYTES)
        self._held: dict[object, int] = {}
        self.used = 0

    def hold(self, owner: object, size: int) -> None:
        """Set how many bytes `owner` holds. Raises UnavailableError if there is no room."""
        used = self.used - self._held.get(owner, 0) + size
        if used > self._limit:
            raise UnavailableError(
                f"the {self._what} in flight may have {format_size(self._limit)} in all",
                "try again later, or raise --max-request-size, which this limit follows",
            )
        self.used, self._held[owner] = used, size

    def release(self, owner: object) -> None:
        self.used -= self._held.pop(owner, 0)


class SizeLimits:
    """The size limits that follow from --max-request-size."""

    def __init__(self, request_bytes: int) -> None:
        self.request_bytes, self.reply_bytes = request_bytes, 4 * request_bytes
        self.requests = ByteBudget("requests", 4 * self.request_bytes)
        self.replies = ByteBudget("replies", 2 * self.reply_bytes)

    def release(self, request: object) -> None:
        if self.requests.used or self.replies.used:
            self.requests.release(request)
            self.replies.release(request)
