"""Limits the size of each request and reply, and the memory that all of them take together."""

from __future__ import annotations

from dlctl.errors import UnavailableError
from dlctl.spec.units import format_size

UNCOUNTED_BYTES = 1 << 16
"""Bodies up to this size are not counted, so that large requests cannot lock small ones out."""
_MIN_BUDGET_BYTES = 64 << 20


class ByteBudget:
    """A number of bytes that all request bodies in flight, or all replies, share."""

    def __init__(self, label: str, limit: int) -> None:
        self._label, self._limit = label, max(limit, _MIN_BUDGET_BYTES)
        self._reserved: dict[object, int] = {}
        self.used = 0

    def reserve(self, owner: object, size: int) -> None:
        """Set how many bytes `owner` has reserved. Raises UnavailableError if there is no room."""
        used = self.used - self._reserved.get(owner, 0) + size
        if used > self._limit:
            raise UnavailableError(
                f"the {self._label} in flight may have {format_size(self._limit)} in all",
                "try again later, or raise --max-request-size, which this limit follows",
            )
        self.used, self._reserved[owner] = used, size

    def release(self, owner: object) -> None:
        self.used -= self._reserved.pop(owner, 0)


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
