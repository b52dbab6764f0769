"""Finds a classifier's label names in its data, and gives each its index."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from dlctl.errors import SettingError, did_you_mean
from dlctl.hf.rows import RowError

_MOST_SINGLE_LABELS = 50


def find_labels(labels: Iterable[str], model_labels: Sequence[str]) -> list[str]:
    """Return the names in the order of the model's outputs. Letter case does not tell two apart.

    They are sorted, unless the model already has outputs of these names, which it then keeps.
    """
    counts = Counter(labels)
    by_frequency = sorted(counts, key=lambda label: (-counts[label], label))
    names = {label.casefold(): label for label in reversed(by_frequency)}
    hint = "check which column is the label, and name it in data.columns"
    if len(names) < 2:
        problem = f"every example has the label {by_frequency[0]}"
        raise SettingError(("data", "train"), problem, "add examples of the other labels", hint)
    if len(names) == counts.total() > _MOST_SINGLE_LABELS:
        raise SettingError(("data", "train"), "every example has a label of its own", hint)
    known = [label.casefold() for label in model_labels]
    if sorted(known) == sorted(names):
        return [names[label] for label in known]
    are_numbers = all(re.fullmatch("-?[0-9]+", label) for label in names)
    return [names[label] for label in sorted(names, key=int if are_numbers else str)]


class LabelIndex:
    """Looks up a label's index. If the names are words, the data may also give the index itself."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indexes = {name.casefold(): index for index, name in enumerate(names)}
        if not any(name.lstrip("-").isdecimal() for name in names):
            self._indexes |= {str(index): index for index in range(len(names))}

    def find(self, where: str, label: str) -> int:
        if (index := self._indexes.get(label.casefold())) is None:
            hint = did_you_mean(label, self._names) or "correct it, or list all in model.labels"
            known = ", ".join(self._names[:12]) + (", ..." if self._names[12:] else "")
            raise RowError(where, f"the label {label} is not one of {known}", hint)
        return index
