"""Turns SIGINT and SIGTERM into a stop request, which is acted on where that is safe."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Collection
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from dlctl.errors import StoppedError

Result = TypeVar("Result")

POLL_SECONDS = 0.05


class Interrupts:
    """A cancellation token for a `with` block.

    Inside the block, the first SIGINT or SIGTERM only sets `error`. A second signal has its usual
    effect, so the user can always stop at once.
    """

    def __init__(self) -> None:
        self.stop_request: Path | None = None
        """The file that `dlctl stop` creates. It counts as a signal, and may hold a reason."""
        self._error: StoppedError | None = None
        self._previous_handlers: dict[int, Any] = {}

    @property
    def error(self) -> StoppedError | None:
        """The error to stop with, once a stop has been requested."""
        if self._error is None and self.stop_request and self.stop_request.exists():
            reason = ""
            with contextlib.suppress(OSError):
                reason = self.stop_request.read_text()
            self._error = StoppedError(reason or "stopped by `dlctl stop`")
            self._error.exit_code = 128 + signal.SIGTERM
        return self._error

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore_handlers()

    def wait_for(self, futures: Collection[Future[Any]]) -> None:
        """Wait for all futures, but raise `error` as soon as a stop is requested."""
        while self.error is None and wait(futures, POLL_SECONDS).not_done:
            pass
        if self.error:
            raise self.error

    def result_of(self, future: Future[Result]) -> Result:
        """Return a future's result, but raise `error` as soon as a stop is requested."""
        self.wait_for([future])
        return future.result()

    def _on_signal(self, number: int, _frame: object) -> None:
        self._error = StoppedError.from_signal(number)
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
