"""The counts and flags that workers tell each other when they average their models."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dlctl import torch_compat
from dlctl.model.step_stats import StepStats


@dataclass
class RoundSummary:
    """What one worker has done since it last reported, or what several have done together."""

    steps: int = 0
    position: int = 0
    stats: StepStats = field(default_factory=StepStats)
    updated: bool = False
    has_more_data: bool = True
    wants_sync_point: bool = False
    wants_stop: bool = False
    changed: list[bool] = field(default_factory=list)
    """For each of the model's tensors, whether it may differ from the shared weights."""
    fragment_weights: list[float] = field(default_factory=list)
    """Under streaming, how much was trained on since each fragment was last sent."""
    waited_seconds: float = 0
    """Under streaming, the wait for the last exchange. Of several workers, it is the shortest."""
    reshaped: list[bool] = field(default_factory=list)
    """For each of the model's buffers, whether its shape differs from that of its shared value."""

    def to_row(self) -> Tensor:
        stats = self.stats
        sums = [stats.examples, stats.weight, stats.weighted_loss, *self.fragment_weights]
        maxima = [-self.waited_seconds, self.steps, self.position, self.updated]
        maxima += [self.has_more_data, self.wants_sync_point, self.wants_stop]
        return torch.tensor([*sums, *maxima, *self.changed, *self.reshaped], dtype=torch.float64)

    def combine(self, rows: Tensor) -> RoundSummary:
        """Return the summary of a table, whose rows are laid out like this summary's."""
        count = 3 + len(self.fragment_weights)
        examples, weight, weighted_loss, *fragment_weights = rows[:, :count].sum(0).tolist()
        waited, steps, position, *flags = rows[:, count:].amax(0).tolist()
        updated, has_more_data, wants_sync_point, wants_stop, *by_tensor = map(bool, flags)
        return RoundSummary(
            int(steps),
            int(position),
            StepStats(examples, weight, weighted_loss),
            updated,
            has_more_data,
            wants_sync_point,
            wants_stop,
            by_tensor[: len(self.changed)],
            fragment_weights,
            -waited,
            by_tensor[len(self.changed) :],
        )

    def gather(self, group: dist.ProcessGroup | None = None) -> Tensor:
        """Return a table with the row of each worker in the group. This is a collective."""
        row, workers = self.to_row(), dist.get_world_size(group)
        table = row.new_empty(workers * len(row))
        torch_compat.all_gather_single(table, row, group)
        return table.view(workers, -1)
