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
        self.is_hidden = False
        """Whether steps have been compiled or captured in a CUDA graph, and so call no hook."""
        self._called: set[int] = set()

    def __call__(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # a changing count would make every step compile again
            self.is_hidden = True
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.is_hidden = True
        self.last_step_at = time.monotonic()
        if not self._called or id(optimizer) in self._called:
            self.steps += 1
            self._called.clear()
        self._called.add(id(optimizer))
