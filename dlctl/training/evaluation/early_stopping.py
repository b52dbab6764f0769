"""Decides when a metric has stopped improving."""

from __future__ import annotations

import math

from dlctl.spec.run.scheduler import EarlyStopping
from dlctl.training.progress import Progress


def should_stop_early(settings: EarlyStopping, value: float, progress: Progress) -> bool:
    """Count one evaluation in `progress`, and return whether the run should stop."""
    metric, best = progress.best_score or (None, None)
    if metric != settings.metric:  # A resumed run may watch another metric.
        best = None
    if math.isfinite(value) and settings.is_better(value, best):
        progress.best_score, progress.evaluations_since_best = [settings.metric, value], 0
    else:
        progress.evaluations_since_best += 1
    return progress.evaluations_since_best >= settings.patience
