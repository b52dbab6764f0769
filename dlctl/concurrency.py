"""Runs a function in a daemon thread, or only once for all threads.

A ThreadPoolExecutor is not used, because its threads delay the exit of the process.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def run_in_thread(
    work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Future[Result]:
    """Call `work` in a new daemon thread, and return a future for its result."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def computed_once(work: Callable[[], Result]) -> Callable[[], Result]:
    """Cache a function's result. With `functools.cache` alone, racing threads each compute it."""
    lock, cached = threading.Lock(), functools.cache(work)

    @functools.wraps(work)
    def result() -> Result:
        with lock:
            return cached()

    return result
