"""These tests check what each role and strategy adds, for a 10-20-27 MLP in fp32 with AdamW."""

import pytest
from torch import nn

from dlctl.errors import SettingError
from tests.memory import mlp_formulas
from tests.memory.reports import report_for_cluster

WEIGHTS, LARGEST = 3148, 4 * 20 * 27


def report_of(strategy, hosts=None, **data):
    cluster = {"jobs": {"worker": ["a*2"], "ps": ["b*2"], "evaluator": ["c"]}, "hosts": hosts or {}}
    settings = mlp_formulas.run_file([10, 20, 27], 2) | {"strategy": strategy, "cluster": cluster}
    settings |= {"optimizer": {"factory": "torch.optim:AdamW"}, "data": {"eval": "m:f", **data}}
    return report_for_cluster(settings)


def half_mlp():
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 27)).bfloat16()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


def parts_of(report):
    return {task.task: task.requirements[0].parts for task in report.tasks}


def test_averaging_holds_copies_and_the_first_worker_snapshots():
    parts = parts_of(report_of({"kind": "parameter-averaging", "outer": {}}))
    assert list(parts) == ["worker:0", "worker:1", "evaluator:0"]
    assert parts["worker:1"]["averaging_copies"] == parts["worker:1"]["outer_momentum"] == WEIGHTS
    assert [each.get("snapshots") for each in parts.values()] == [2 * WEIGHTS, None, WEIGHTS]
    assert "gradient_buckets" not in parts["worker:1"]


def test_the_outer_momentum_of_half_precision_weights_is_float32():
    settings = mlp_formulas.run_file([10, 20, 27], 2) | {
        "model": f"{__name__}:half_mlp",
        "strategy": {"kind": "parameter-averaging", "outer": {}},
        "cluster": {"jobs": {"worker": ["a*2"]}},
    }
    parts = parts_of(report_for_cluster(settings))["worker:1"]
    assert (parts["averaging_copies"], parts["outer_momentum"]) == (WEIGHTS // 2, WEIGHTS)


def test_streaming_holds_a_message_from_each_sender():
    strategy = {"kind": "parameter-averaging", "compression": "int8", "overlap": 1}
    message = round(WEIGHTS / 4 * (1 + 2 / 64))
    copies = parts_of(report_of(strategy))["worker:1"]["averaging_copies"]
    assert WEIGHTS + 2 * message <= copies <= WEIGHTS + 2 * message + 3 * LARGEST

    settings = mlp_formulas.run_file([10, 20, 27], 2) | {"strategy": strategy}
    settings |= {"cluster": {"jobs": {"worker": ["a*4", "b*4", "c*4"]}}}
    report = report_for_cluster(settings | {"training": {"device": "cuda"}}, device="cuda")
    assert report.tasks[0].requirements[1].parts["messages"] == 3 * message


def test_more_fragments_than_tensors_are_refused_before_the_run():
    with pytest.raises(SettingError, match="use 4 at most"):
        report_of({"kind": "parameter-averaging", "fragments": 5})


def test_ps_tasks_hold_the_optimizers_state_and_workers_do_not():
    report = report_of({"kind": "parameter-server"})
    assert report.by_type["updater_state"] == 0
    held = [parts_of(report)[task]["tensors"] for task in ("ps:0", "ps:1")]
    assert held == pytest.approx([3 * LARGEST, 3 * (WEIGHTS - LARGEST)], abs=16)


def test_a_ps_task_that_does_not_fit_is_named():
    refusal = report_of(
        {"kind": "parameter-server"}, {"b": {"memory": "1MiB"}}
    ).does_not_fit_error()
    assert (refusal.task, "add ps tasks" in str(refusal)) == ("ps:0", True)


def test_batches_that_are_loaded_ahead_count():
    few, many = (parts_of(report_of({}, prefetch=2, loaders=n))["worker:0"] for n in (0, 4))
    assert many["batches"] * (1 + 2) == few["batches"] * (1 + 4 * 2)


@pytest.mark.parametrize(
    ("workers", "kind", "mode", "mib"),
    [
        (["a"], "all-reduce", "training", 0),
        (["a", "b"], "all-reduce", "training", 2 * 1 * 12),  # channels × peers × MiB
        (["a*2"], "parameter-averaging", "training", 24 * 1 * 12),
        (["a*8", "b"], "all-reduce", "training", 24 * 3 * 12),
        (["a*2"], "parameter-server", "training", 0),
        (["a*2"], "all-reduce", "inference", 0),
    ],
)
def test_workers_that_run_collectives_on_gpus_hold_nccls_buffers(workers, kind, mode, mib):
    jobs = {"worker": workers} | ({"ps": ["c"]} if kind == "parameter-server" else {})
    settings = mlp_formulas.run_file([10, 20, 27], 2) | {"strategy": {"kind": kind}}
    settings |= {"cluster": {"jobs": jobs}, "training": {"device": "cuda"}}
    report = report_for_cluster(settings, mode=mode, device="cuda")
    held = {parts.get("nccl", 0) for task, parts in parts_of(report).items() if "worker" in task}
    assert held == {mib << 20}
    assert any("NCCL" in text for text in report.assumptions) == bool(mib)
