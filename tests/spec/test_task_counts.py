"""`--nproc-per-node cpu` and `auto` count a host's cores or GPUs."""

import pytest

from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.run.config import RunConfig


@pytest.mark.parametrize(
    ("count", "gpus", "workers"), [("cpu", 2, 6), ("auto", 2, 2), ("auto", 0, 6)]
)
def test_a_run_file_gets_a_worker_for_each_gpu_or_core(count, gpus, workers):
    config = RunConfig.model_validate({"model": "a.py:b", "training": {"nproc_per_node": count}})
    free = {f"cuda:{n}": 1 << 30 for n in range(gpus)}
    expanded = expand_tasks(config, {"localhost": Resources("m", cores=6, gpus=free)})
    assert len(expanded.cluster.jobs["worker"]) == workers
