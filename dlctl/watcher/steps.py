"""This module counts the training steps of a script, from the calls of its optimizers."""

from __future__ import annotations

import time

import torch


class StepCounter:
    """A global optimizer hook that counts steps.

    With several optimizers, as in a GAN, the next step begins when one of them is called again.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.last_step_at: float | None = None
        self._called: set[int] = set()

    def __call__(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # a changing count would make every step compile again
            return
        self.last_step_at = time.monotonic()
        if not self._called or id(optimizer) in self._called:
            self.steps += 1
            self._called.clear()
        self._called.add(id(optimizer))
