"""This module repeats measurements, and prints their medians, spreads and targets."""

from statistics import median


def in_turns(contenders, repeats):
    """Return each contender's results. They alternate, so that drift affects all equally."""
    results = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def spread(values, form=".2f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(title, results, against, form=".2f"):
    print(f"\n{title}: median (range), and its ratio to {against}")
    for name, values in results.items():
        ratio = median(values) / median(results[against])
        print(f"  {name:34}{spread(values, form):30}{ratio:.2f}", flush=True)


def ratio(results, first, second):
    return median(results[first]) / median(results[second])


class Targets:
    """This collects a benchmark's targets, and whether each was met."""

    def __init__(self):
        self.missed = []

    def at_most(self, what, value, limit):
        self._note(what, value, "at most", limit, value <= limit)

    def at_least(self, what, value, limit):
        self._note(what, value, "at least", limit, value >= limit)

    def _note(self, what, value, word, limit, is_met):
        print(f"{'met   ' if is_met else 'MISSED'} {what}: {value:.3g}, {word} {limit}", flush=True)
        self.missed += [] if is_met else [what]

    @property
    def exit_code(self):
        return int(bool(self.missed))
