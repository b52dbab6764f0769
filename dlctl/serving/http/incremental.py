"""Runs long decoding work in short steps, so that the event loop goes on answering.

A thread would not do: the JSON parser holds the GIL until it has finished.
"""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
"""A generator that yields after every few milliseconds of work, and returns its result."""


def run_to_completion(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


async def run_cooperatively(steps: Steps[Result], turn: asyncio.Lock) -> Result:
    """Run one step at a time. All that share `turn` get one step for each pass of the loop."""
    while True:
        async with turn:
            try:
                next(steps)
            except StopIteration as end:
                return end.value
            finally:
                await asyncio.sleep(0)
