"""This module checks a finished run's metrics against `--require`."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dlctl.errors import RequirementError, SpecError, combine_errors, did_you_mean

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_FORM = re.compile(rf"\s*([^<>=]*[^<>=\s])\s*({'|'.join(_OPERATORS)})\s*(\S+)\s*")


class MetricGate(NamedTuple):
    """A metric gate is one `--require`, such as `eval_accuracy>=0.9`."""

    metric: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> MetricGate:
        found = _FORM.fullmatch(text)
        try:
            if found and math.isfinite(bound := float(found[3])):
                return cls(found[1], found[2], bound)
        except ValueError:
            pass
        hint = "write it like --require 'eval_accuracy>=0.9', in quotes so the shell leaves > alone"
        raise SpecError(f"--require {text}: not a metric compared with a number", hint)


def check_metric_gates(
    requirements: Iterable[str], metrics: Mapping[str, float | None]
) -> RequirementError | None:
    """Return an error that lists each `--require` that the metrics miss, or None."""
    errors = []
    for text in requirements:
        metric, sign, bound = MetricGate.parse(text)
        if metric not in metrics:
            hint = did_you_mean(metric, metrics) or f"it has {', '.join(metrics)}"
            if not metrics:
                hint = "a script reports metrics in the file DLCTL_METRICS, or for TensorBoard"
            elif metric.startswith("best.") and not any(m.startswith("best.") for m in metrics):
                hint = "set checkpoint.best or early_stopping, so that the best weights are kept"
            errors.append(RequirementError(f"--require {text}: the run has no {metric}", hint))
        elif (value := metrics[metric]) is None or not _OPERATORS[sign](value, bound):
            shown = "not finite" if value is None else f"{value:.9g}"
            errors.append(RequirementError(f"--require {text}: {metric} is {shown}"))
    return combine_errors(errors) if errors else None
