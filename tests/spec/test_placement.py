import pytest

from dlctl.errors import HostError, SettingError
from dlctl.spec.placement.api import place_offline
from dlctl.spec.placement.tasks import Resources, place_run_file
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import ScriptConfig

TWO_GPUS = {"cuda:0": 100, "cuda:1": 200}


def config(workers, device="auto", nproc=None, **cluster):
    jobs = workers if isinstance(workers, dict) else {"worker": workers}
    training = {"device": device, "nproc_per_node": nproc}
    return RunConfig(model="m:f", cluster={"jobs": jobs, **cluster}, training=training)


def devices(placement):
    return [task.device for task in placement.tasks]


def test_each_task_gets_a_gpu_and_its_share_of_the_cores():
    probed = {"a": Resources("a", 9, 1, TWO_GPUS), "b": Resources("b", 4, 1, TWO_GPUS)}
    hosts = {"b": {"devices": ["cuda:1"], "device_memory": 50}}
    tasks = place_run_file(config(["a", "b", "a"], hosts=hosts), probed).tasks
    assert [(t.rank, t.local_rank, t.device, t.device_bytes, t.threads) for t in tasks] == [
        (0, 0, "cuda:0", 100, 4),
        (1, 0, "cuda:1", 50, 4),
        (2, 1, "cuda:1", 200, 4),
    ]


def test_two_names_of_one_machine_share_it():
    same = Resources("machine", 8, 1, TWO_GPUS)
    tasks = place_run_file(config(["a", "b"]), {"a": same, "b": same}).tasks
    assert [(task.device, task.threads) for task in tasks] == [("cuda:0", 4), ("cuda:1", 4)]


def test_too_few_gpus():
    probed = {"a": Resources("a", 2, 1, TWO_GPUS), "b": Resources("b", 2, 1, {})}
    placement = place_run_file(config(["a", "b"]), probed)
    assert devices(placement) == ["cpu", "cpu"]
    assert "not every task on b has a GPU" in placement.warnings[0]
    with pytest.raises(HostError, match=r"(?s)a has 2 usable GPUs for 3 tasks.*b has 0"):
        place_run_file(config(["a*3", "b"], "cuda"), probed)
    with pytest.raises(HostError, match="a has no cuda:7"):
        place_run_file(config(["a"], defaults={"devices": ["cuda:7"]}), probed)
    with pytest.raises(SettingError, match=r"cluster\.defaults\.devices: 1 GPU for the 2 tasks"):
        place_run_file(config(["a*2"], defaults={"devices": ["cuda:0"]}), probed)


def test_without_connecting_the_spec_decides():
    assert devices(place_offline(config(["a*2"]))) == ["cpu", "cpu"]
    declared = place_offline(config(["a*2"], defaults={"device_memory": 9, "memory": 7}))
    assert devices(declared) == ["cuda:0", "cuda:1"]
    assert (declared.tasks[1].device_bytes, declared.hosts["a"].memory_bytes) == (9, 7)


def test_jobs_that_do_not_train():
    placement = place_offline(config({"worker": ["a"], "ps": ["b"]}))
    assert (list(placement.hosts), placement.warnings) == (
        ["a"],
        ["job ps is not started: all-reduce has no use for it"],
    )
    with pytest.raises(SettingError, match="rename workers to worker"):
        place_offline(config({"workers": ["a"], "ps": ["b"]}))


@pytest.mark.parametrize(
    ("settings", "weight", "warning"),
    [
        ({}, 2, "weights have no effect without data.partition: weighted"),
        ({"data": {"partition": "weighted"}}, None, "no host has a weight"),
        ({"sharding": {"layers": "blocks.*"}}, None, "sharding.layers has no effect"),
        ({"script": {"path": "a.py"}}, 2, "weights have no effect on a script"),
    ],
)
def test_a_setting_that_this_run_does_not_use_gets_a_warning(settings, weight, warning):
    cluster = {"jobs": {"worker": ["a", "b"]}, "hosts": {"a": {"weight": weight}}}
    if "script" in settings:
        run = ScriptConfig(cluster=cluster, **settings)
    else:
        run = RunConfig(model="m:f", cluster=cluster, **settings)
    [found] = place_offline(run).warnings
    assert warning in found


def gpu_host(machine, count, container="", **fields):
    names = [f"cuda:{index}" for index in range(count)]
    uuids = {name: f"GPU-{machine}{container}-{name}" for name in names}
    return Resources(machine, 8, 1, **{"gpus": dict.fromkeys(names, 80), "uuids": uuids, **fields})


def test_nproc_per_node_gives_each_host_its_workers():
    probed = {"a": gpu_host("a", 3), "b": gpu_host("b", 2)}
    each_gpu = place_run_file(config(["a", "b"], nproc="gpu"), probed)
    assert [(t.host, t.rank, t.local_rank, t.device) for t in each_gpu.tasks] == [
        ("a", 0, 0, "cuda:0"),
        ("a", 1, 1, "cuda:1"),
        ("a", 2, 2, "cuda:2"),
        ("b", 3, 0, "cuda:0"),
        ("b", 4, 1, "cuda:1"),
    ]
    assert each_gpu.warnings == []
    assert [t.host for t in place_run_file(config(["a", "b"], nproc=2), probed).tasks] == [*"aabb"]
    with pytest.raises(HostError, match="b has no usable GPU, and --nproc-per-node is gpu"):
        place_run_file(config(["a", "b"], nproc="gpu"), probed | {"b": gpu_host("b", 0)})


def test_idle_gpus_are_counted():
    probed = {"a": gpu_host("a", 8), "b": gpu_host("b", 8)}
    assert place_run_file(config(["a", "b"]), probed).warnings == [
        "this run uses 2 GPUs, and 14 more are idle: add --nproc-per-node gpu to use them"
    ]
    assert place_run_file(config(["a", "b"], "cpu"), probed).warnings == []
    assert place_run_file(config(["a"], defaults={"devices": ["cuda:3"]}), probed).warnings == []
    probed["b"] = gpu_host("b", 8, claimed=["cuda:0"], busy=["cuda:5"])
    [warning] = place_run_file(config(["a", "b"]), probed).warnings
    assert "12 more are idle: add --nproc-per-node 6" in warning


def test_free_gpus_come_first_and_local_rank_is_their_index():
    gpus = {"cuda:0": 1, "cuda:1": 80, "cuda:2": 30, "cuda:3": 80}
    host = gpu_host("a", 4, gpus=gpus, busy=["cuda:0", "cuda:2"], claimed=["cuda:1"])
    placement = place_run_file(config(["a*2"]), {"a": host})
    assert devices(placement) == ["cuda:3", "cuda:2"]
    for task in placement.tasks:
        assert task.visible_gpus[task.local_rank] == task.device
        assert task.local_device == f"cuda:{task.local_rank}"
    assert placement.warnings == ["another program is using cuda:2 on a, which has 30 B free"]


def test_containers_on_one_machine_use_their_own_gpus_and_share_its_cores():
    probed = {name: gpu_host("machine", 1, container=name) for name in "ab"}
    tasks = place_run_file(config(["a", "b"]), probed).tasks
    assert [(t.device, t.local_rank, t.threads) for t in tasks] == [("cuda:0", 0, 4)] * 2


def test_gpus_that_cannot_be_used_are_an_error_unless_cpus_are_asked_for():
    probed = {"a": gpu_host("a", 0, gpu_error=["nvidia-smi failed", "reboot"])}
    with pytest.raises(HostError, match=r"(?s)a: nvidia-smi failed.*reboot.*training.device=cpu"):
        place_run_file(config(["a"]), probed)
    assert devices(place_run_file(config(["a"], "cpu"), probed)) == ["cpu"]
    assert devices(place_run_file(config(["a"], defaults={"devices": ["cpu"]}), probed)) == ["cpu"]


def test_backup_workers_are_counted_with_nproc_per_node():
    def placed(nproc):
        strategy = {"kind": "parameter-server", "mode": "sync", "backup_workers": 2}
        cluster, training = {"jobs": {"worker": ["a"], "ps": ["b"]}}, {"nproc_per_node": nproc}
        settings = RunConfig(model="m:f", cluster=cluster, strategy=strategy, training=training)
        return place_offline(settings)

    assert (len(placed(3).workers), len(placed("gpu").workers)) == (3, 1)
    with pytest.raises(SettingError, match="2 of 2 workers leaves none"):
        placed(2)
