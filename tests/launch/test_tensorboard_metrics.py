"""What torch's SummaryWriter writes becomes a script's metrics."""

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from dlctl.launch.jobs.tensorboard_metrics import TensorBoardMetrics
from dlctl.records.folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def values(reader):
    return [(e["step"], *item) for e in reader.read_fetched() for item in e["values"].items()]


def test_scalars_are_read_once_and_all_else_is_skipped(folder):
    reader = TensorBoardMetrics([], folder)
    with SummaryWriter(folder.outputs / "tb") as writer:
        writer.add_scalar("accuracy", 0.9, 1)
        writer.add_image("large", torch.rand(3, 600, 600), 1)
        writer.add_text("note", "text", 1)
        writer.add_histogram("weights", torch.rand(9), 1)
        writer.add_scalar("perte/é", 2.5, 2, new_style=True)
        writer.flush()
        assert values(reader) == [(1, "accuracy", 0.9), (2, "perte/é", 2.5)]
        writer.add_scalars("loss", {"train": 1.0, "val": 2.0}, 3)
    assert values(reader) == [(3, "loss", 1.0), (3, "loss_val/loss", 2.0)]
    assert values(reader) == []


def test_a_file_that_is_cut_short_damaged_or_shipped(folder):
    with SummaryWriter(folder.code / "old") as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
    [shipped] = (folder.code / "old").iterdir()
    data, reader = shipped.read_bytes(), TensorBoardMetrics([], folder)
    (folder.outputs / "old").mkdir(parents=True)
    (folder.outputs / "old" / shipped.name).write_bytes(data)
    (folder.outputs / "noise.tfevents").write_bytes(bytes(range(99)))
    (folder.outputs / "new.tfevents").write_bytes(data[:-3])
    assert values(reader) == [(0, "loss", 0), (1, "loss", 1)]
    (folder.outputs / "new.tfevents").write_bytes(data)
    assert values(reader) == [(2, "loss", 2)]
