"""Runs long decoding work in short steps, so that the event loop stays responsive.

A thread would not help, because the JSON parser holds the GIL until it has finished.
"""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
"""A generator that yields after every few milliseconds of work, and returns its result."""


def run_to_completion(steps: Steps[Result]) -> Result:
    """Run all steps without yielding to the event loop."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


async def run_cooperatively(steps: Steps[Result], lock: asyncio.Lock) -> Result:
    """Run one step at a time. The callers that share `lock` run one step per loop iteration."""
    while True:
        async with lock:
            try:
                next(steps)
            except StopIteration as end:
                return end.value
            finally:
                await asyncio.sleep(0)
