"""Weighted means that are summed on each worker and combined exactly."""

from __future__ import annotations

from collections import defaultdict

from dlctl.distributed.collectives import all_gather_json

SKIPPED = "skipped_batches"


class WeightedMeans:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, weighted_value: float, weight: float) -> None:
        sums = self.sums[name]
        sums[0] += weighted_value
        sums[1] += weight

    def skip(self, batches: int) -> None:
        """Count batches that were passed over. They are reported as a sum, and not as a mean."""
        if batches:
            self.add(SKIPPED, batches, 0)

    def over_all_workers(self) -> dict[str, float]:
        """A collective. A name that had no weight anywhere is left out."""
        combined = WeightedMeans()
        for sums in all_gather_json(self.sums):
            for name, (weighted_value, weight) in sums.items():
                combined.add(name, weighted_value, weight)
        return {
            name: value / (weight or 1)
            for name, (value, weight) in combined.sums.items()
            if weight or name == SKIPPED
        }
