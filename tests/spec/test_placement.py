import pytest

from dlctl.errors import HostError, SettingError
from dlctl.spec.kinds import place_unconnected
from dlctl.spec.placement import Resources, place
from dlctl.spec.run import RunConfig

TWO_GPUS = {"cuda:0": 100, "cuda:1": 200}


def config(workers, device="auto", **cluster):
    jobs = workers if isinstance(workers, dict) else {"worker": workers}
    return RunConfig(model="m:f", cluster={"jobs": jobs, **cluster}, training={"device": device})


def devices(placement):
    return [task.device for task in placement.tasks]


def test_each_task_gets_a_gpu_and_its_share_of_the_cores():
    probed = {"a": Resources("a", 9, 1, TWO_GPUS), "b": Resources("b", 4, 1, TWO_GPUS)}
    hosts = {"b": {"devices": ["cuda:1"], "device_memory": 50}}
    tasks = place(config(["a", "b", "a"], hosts=hosts), probed).tasks
    assert [(t.rank, t.local_rank, t.device, t.device_bytes, t.threads) for t in tasks] == [
        (0, 0, "cuda:0", 100, 4),
        (1, 0, "cuda:1", 50, 4),
        (2, 1, "cuda:1", 200, 4),
    ]


def test_two_names_of_one_machine_share_it():
    same = Resources("machine", 8, 1, TWO_GPUS)
    tasks = place(config(["a", "b"]), {"a": same, "b": same}).tasks
    assert [(task.device, task.threads) for task in tasks] == [("cuda:0", 4), ("cuda:1", 4)]


def test_too_few_gpus():
    probed = {"a": Resources("a", 2, 1, TWO_GPUS), "b": Resources("b", 2, 1, {})}
    placement = place(config(["a", "b"]), probed)
    assert devices(placement) == ["cpu", "cpu"]
    assert "not every task on b has a GPU" in placement.warnings[0]
    with pytest.raises(HostError, match=r"(?s)a has 2 usable GPUs for 3 tasks.*b has 0"):
        place(config(["a*3", "b"], "cuda"), probed)
    with pytest.raises(HostError, match="a has no cuda:7"):
        place(config(["a"], defaults={"devices": ["cuda:7"]}), probed)
    with pytest.raises(SettingError, match=r"cluster\.defaults\.devices: 1 GPU for the 2 tasks"):
        place(config(["a*2"], defaults={"devices": ["cuda:0"]}), probed)


def test_without_connecting_the_spec_decides():
    assert devices(place_unconnected(config(["a*2"]))) == ["cpu", "cpu"]
    declared = place_unconnected(config(["a*2"], defaults={"device_memory": 9, "memory": 7}))
    assert devices(declared) == ["cuda:0", "cuda:1"]
    assert (declared.tasks[1].device_bytes, declared.hosts["a"].memory_bytes) == (9, 7)


def test_jobs_that_do_not_train():
    placement = place_unconnected(config({"worker": ["a"], "ps": ["b"]}))
    assert (list(placement.hosts), placement.warnings) == (
        ["a"],
        ["job ps is not started: all-reduce has no use for it"],
    )
    with pytest.raises(SettingError, match="rename workers to worker"):
        place_unconnected(config({"workers": ["a"], "ps": ["b"]}))
