"""How far training has come, as checkpoints store it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlctl.data.sampler import Span
from dlctl.model.step_stats import StepStats

# The keys in checkpoints are frozen. These are the fields whose key differs from their name.
_STORED_KEYS = {
    "consumed": "used",
    "epoch_start": "before_epoch",
    "epoch_layout": "dealt_by",
    "sync_points": "pauses",
    "summarized_at": "summed_up_at",
}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}


@dataclass
class Progress:
    """The counters of a run and its position in the data. All workers agree at each sync point."""

    step: int = 0
    examples: int = 0
    weight: float = 0
    """The sum of the losses' denominators, such as tokens, over the run."""
    weighted_loss: float = 0
    """The sum of each loss times its denominator, over the run."""
    updated: bool = False
    """Whether any step has changed the weights."""
    epoch: int = 0
    position: int = 0
    """Where the next step begins in the epoch's order of examples, if workers step together."""
    consumed: list[Span] = field(default_factory=list)
    """The parts of that order that have been trained on, if workers are asynchronous."""
    epoch_start: Sequence[float] = (0, 0, 0)
    """The values of `step`, `weight` and `weighted_loss` when this epoch began."""
    epoch_layout: Sequence[Any] | None = None
    """The fields of the `BatchLayout` that this epoch began with."""
    sync_points: int = 0
    """The number of evaluations and epoch ends so far."""
    evaluated_at: int = -1
    """The step of the last evaluation."""
    summarized_at: int = -1
    """The step at which the metrics of an epoch, or of a last partial one, were last reported."""
    stopping: bool = False
    """Whether a hook or early stopping has asked to end the run."""
    metrics: dict[str, float] = field(default_factory=dict)
    best_score: Sequence[Any] | None = None
    """The name of early stopping's metric, and its best value so far."""
    evaluations_since_best: int = 0

    def state_dict(self) -> dict[str, Any]:
        state = {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}
        return state | {"metrics": dict(self.metrics)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Progress:
        return cls(**{_FIELD_NAMES.get(key, key): value for key, value in state.items()})

    def advance(self, total: StepStats, steps: int = 1) -> None:
        self.step += steps
        self.examples += round(total.examples)
        self.weight += total.weight
        self.weighted_loss += total.weighted_loss

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.consumed, self.epoch_layout = epoch, 0, [], None
        self.epoch_start = (self.step, self.weight, self.weighted_loss)

    @property
    def epoch_loss(self) -> float | None:
        """The mean loss of this epoch so far."""
        _, weight, weighted_loss = self.epoch_start
        epoch_weight = self.weight - weight
        return (self.weighted_loss - weighted_loss) / epoch_weight if epoch_weight else None
