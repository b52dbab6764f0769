"""The RAM of Python and its libraries is measured once, however many models are traced."""

import pytest
from torch import nn

from dlctl.memory.trace.process_baseline import ProcessGrowth
from tests.memory.reports import NUMBERS, report_of

LEFT_BYTES = 200 << 20
left_in_the_heap = []


def model():
    left_in_the_heap.append(b"x" * LEFT_BYTES)
    return nn.Linear(64, 2)


@pytest.mark.sharding
def test_what_earlier_traces_leave_behind_is_not_charged_to_the_workers():
    settings = {"model": f"{__name__}:model", "example": NUMBERS, "sharding": {"over": "auto"}}
    before = ProcessGrowth.so_far().resident
    report = report_of(settings, budget=1 << 20, workers=4, per_host=2)
    builds = len(left_in_the_heap)
    left_in_the_heap.clear()
    assert builds >= 3
    assert report.tasks[0].requirements[0].parts["interpreter"] - before < 2 * LEFT_BYTES
