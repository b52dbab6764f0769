"""This module finds what a classification loss was divided by, such as its number of tokens.

The losses of batches with padded targets or class weights can be combined only with that number.
It is read from the call to `cross_entropy` or `nll_loss`, since a model may shift or flatten its
labels first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

IGNORE_INDEX = -100


@dataclass
class ClassificationLoss:
    """This is one call to `cross_entropy` or `nll_loss`, with its arguments and its result."""

    value: torch.Tensor
    scores: torch.Tensor | None
    target: torch.Tensor
    class_weights: torch.Tensor | None
    ignore_index: int
    reduction: str

    def denominator(self) -> torch.Tensor:
        """Return what reduction `mean` divides by: the targets' count, or their total weight."""
        counted = self.target != self.ignore_index
        if self.class_weights is None:
            return counted.sum()
        return self.class_weights[self.target.long() * counted].mul(counted).sum()


class LossRecorder(TorchFunctionMode):
    """This context manager records the classification losses that are computed inside it."""

    def __init__(self, keep_scores: bool) -> None:
        super().__init__()
        self._keep_scores = keep_scores  # In training, this would keep the logits alive.
        self._calls: list[ClassificationLoss] = []
        self._sums: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Both functions pass the input and the target by position, and the rest by keyword.
        kwargs = kwargs or {}
        value = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum":
            self._sums.append(value)
        if func is functional.cross_entropy or func is functional.nll_loss:
            scores, target = args[0], args[1]
            if not target.is_floating_point() and value.ndim == 0:
                self._calls.append(
                    ClassificationLoss(
                        value,
                        scores if self._keep_scores else None,
                        target,
                        kwargs.get("weight", args[2] if len(args) > 2 else None),
                        kwargs.get("ignore_index", IGNORE_INDEX),
                        kwargs.get("reduction", "mean"),
                    )
                )
        return value

    def is_sum(self, loss: torch.Tensor) -> bool:
        """Return whether this loss came straight from a call with reduction `sum`."""
        return any(value is loss for value in self._sums)

    @property
    def only_call(self) -> ClassificationLoss | None:
        return self._calls[0] if len(self._calls) == 1 else None

    def source_of(self, loss: torch.Tensor) -> ClassificationLoss | None:
        """Return the call that returned this very tensor, if there was one."""
        return next((call for call in self._calls if call.value is loss), None)
