"""Tests the choice of the metric that sums a run up."""

import pytest

from dlctl.records.listing import main_metric


@pytest.mark.parametrize(
    ("names", "main"),
    [
        (["epoch", "train_loss", "val_loss"], "val_loss"),
        (["lr", "psnr"], "psnr"),
        (["distance"], "distance"),
        (["epoch", "distance"], None),
    ],
)
def test_the_main_metric_is_a_loss_or_a_score(names, main):
    assert main_metric(names) == main
