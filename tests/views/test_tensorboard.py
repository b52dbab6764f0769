"""TensorBoard's own reader accepts the event files that dlctl writes."""

import math

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dlctl.records.state import RunState
from dlctl.records.task_state import TaskState
from dlctl.views.tensorboard import TensorBoardWriter


def test_scalars_of_any_size_are_read_back_under_their_tags(tmp_path):
    tasks = {f"worker:{rank}": TaskState("host", "cpu", "worker", rank) for rank in range(2)}
    state, writer = RunState(tmp_path, tasks=tasks), TensorBoardWriter(tmp_path / "board")
    writer({"type": "running", "time": 1.0}, state)
    assert not (tmp_path / "board").exists()

    writer({"type": "progress", "time": 2.0, "step": 0, "loss": 0.0, "learning_rate": None}, state)
    metrics = {"type": "metrics", "time": 3.0, "step": 300, "source": "epoch"}
    writer(metrics | {"task": "worker:0", "values": {"loss": 0.5, "é\udc80": -1e300}}, state)
    writer(metrics | {"task": "worker:1", "values": {"count": 7}}, state)

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    found = {
        tag: [(each.wall_time, each.step, each.value) for each in board.Scalars(tag)]
        for tag in board.Tags()["scalars"]
    }
    assert found == {
        "loss": [(2.0, 0, 0.0)],
        "epoch_loss": [(3.0, 300, 0.5)],
        "é?": [(3.0, 300, -math.inf)],
        "count/worker:1": [(3.0, 300, 7.0)],
    }
