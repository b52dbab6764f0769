"""Weighted means that each worker sums locally, and that are then combined exactly."""

from __future__ import annotations

from collections import defaultdict

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.step_stats import StepStats

SKIPPED_BATCHES = "skipped_batches"


class WeightedMeans:
    """Running sums for the weighted means of named metrics."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        """For each metric, the sum of its weighted values and the sum of its weights."""

    def add(self, name: str, weighted_value: float, weight: float) -> None:
        sums = self.sums[name]
        sums[0] += weighted_value
        sums[1] += weight

    def add_step(self, stats: StepStats) -> None:
        """Add the metrics and the skipped batches of one training step."""
        for name, weighted_mean in stats.weighted_means.items():
            self.add(name, weighted_mean, stats.weight)
        if stats.skipped:
            self.add_skipped(stats.skipped)

    def add_skipped(self, batches: int) -> None:
        """Count skipped batches. They are reported as a sum, and not as a mean."""
        self.add(SKIPPED_BATCHES, batches, 0)

    def over_all_workers(self) -> dict[str, float]:
        """Return the means, without those that have no weight. This is a collective."""
        combined = WeightedMeans()
        for sums in all_gather_json(self.sums):
            for name, (weighted_value, weight) in sums.items():
                combined.add(name, weighted_value, weight)
        return {
            name: value / (weight or 1)
            for name, (value, weight) in combined.sums.items()
            if weight or name == SKIPPED_BATCHES
        }
