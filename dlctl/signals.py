"""SIGINT and SIGTERM as a request that the launcher acts on where it is safe to."""

from __future__ import annotations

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
    """While entered, a signal only sets `error`. A second one has its usual effect."""

    def __init__(self) -> None:
        self.stop_request: Path | None = None
        """`dlctl stop` makes this file, which counts as a first signal."""
        self._error: StoppedError | None = None
        self._earlier: dict[int, Any] = {}

    @property
    def error(self) -> StoppedError | None:
        if self._error is None and self.stop_request and self.stop_request.exists():
            self._error = StoppedError("stopped by `dlctl stop`")
            self._error.exit_code = 128 + signal.SIGTERM
        return self._error

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    def wait_for(self, futures: Collection[Future[Any]]) -> None:
        while self.error is None and wait(futures, POLL_SECONDS).not_done:
            pass
        if self.error:
            raise self.error

    def result_of(self, future: Future[Result]) -> Result:
        self.wait_for([future])
        return future.result()

    def _note(self, number: int, _frame: object) -> None:
        self._error = StoppedError.from_signal(number)
        self._restore()

    def _restore(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
