"""The losses of a step's batches, and their sums.

Reading a number from a GPU makes the host wait for all queued work. So the losses stay on the
device until the backward pass is queued too, and are then read together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlctl.errors import LostPeerError, TrainingError

NOT_FINITE_HINT = "lower the learning rate, set training.clip_norm, or check the data for NaN"


class BatchLoss(NamedTuple):
    """The loss and metrics of one batch. Its tensors are detached, and still on the device."""

    examples: int
    weight: Tensor | float
    loss: Tensor
    summed: bool
    means: dict[str, Any]
    is_skipped: bool = False

    @classmethod
    def skipped(cls, examples: int, device: torch.device) -> BatchLoss:
        return cls(examples, 0, torch.zeros((), device=device), False, {}, is_skipped=True)

    def weighted_loss(self) -> Tensor:
        """Return the batch's term in the step's loss. A batch with no targets adds 0, not NaN."""
        loss = self.loss.float() if self.summed else self.loss.float() * self.weight
        if isinstance(self.weight, Tensor):
            return loss.masked_fill(self.weight == 0, 0)
        return loss if self.weight else torch.zeros_like(loss)


@dataclass
class StepStats:
    """The sums over the batches of a step, as Python numbers."""

    examples: float = 0
    weight: float = 0
    """The sum of the losses' denominators, such as examples or tokens."""
    weighted_loss: float = 0
    summed: bool = False
    """Whether the loss is a sum, and not a mean."""
    weighted_means: dict[str, float] = field(default_factory=dict)
    skipped: int = 0
    """The batches that were None, or for which the step function returned None."""

    @property
    def loss(self) -> float | None:
        return self.weighted_loss / self.weight if self.weight else None

    def add(self, other: StepStats) -> None:
        self.examples += other.examples
        self.weight += other.weight
        self.weighted_loss += other.weighted_loss


def check_loss_is_finite(local: StepStats, total: StepStats) -> None:
    """Fail on a loss that is not finite. Only the worker that caused it reports the root cause."""
    if not math.isfinite(local.weighted_loss):
        raise TrainingError(f"the loss is {local.loss}, which is not finite", NOT_FINITE_HINT)
    if not math.isfinite(total.weighted_loss):
        raise LostPeerError("the workers' combined loss is not finite")


def values_to_read(losses: Sequence[BatchLoss]) -> list[Any]:
    """List the values that `sum_losses` needs as floats."""
    return [value for each in losses for value in (each.weight, each.loss, *each.means.values())]


def sum_losses(losses: Sequence[BatchLoss], numbers: Sequence[float]) -> StepStats:
    """Sum the batches, given the floats that were read for `values_to_read(losses)`."""
    stats, values = StepStats(), iter(numbers)
    for batch in losses:
        weight, loss = next(values), next(values)
        means = {name: next(values) for name in batch.means}
        if not 0 <= weight < math.inf:
            raise TrainingError(f"step returned the weight {weight}", "return a count, 0 or more")
        stats.examples += batch.examples
        stats.skipped += batch.is_skipped
        if weight == 0:
            continue
        stats.weight += weight
        stats.summed = batch.summed
        stats.weighted_loss += loss * (1 if batch.summed else weight)
        for name, mean in means.items():
            stats.weighted_means[name] = stats.weighted_means.get(name, 0.0) + mean * weight
    return stats


def read_floats(values: Sequence[Any], device: torch.device) -> list[float]:
    """Read these numbers and tensors with one copy from the device. A vector gives its elements."""

    def is_on_device(value: Any) -> bool:
        return isinstance(value, Tensor) and value.device.type == device.type

    parts = [each.reshape(-1).double() for each in values if is_on_device(each)]
    read = iter(torch.cat(parts).tolist() if parts else ())
    floats: list[float] = []
    for value in values:
        if is_on_device(value):
            floats += [next(read) for _ in range(value.numel())]
        else:
            floats.append(float(value))
    return floats
