"""These tests check evaluation, loading, collectives and skipped batches against plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dlctl.errors import DlctlError
from tests.memory import phase_models
from tests.memory.reference_steps import true_peak
from tests.memory.reports import NUMBERS, report_for_cluster, report_of

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("fixed_baseline")


def named(name, **args):
    reference = f"tests.memory.phase_models:{name}"
    return {"factory": reference, "args": args} if args else reference


def picture_run(side, count=8, **others):
    data = {"train": named("pictures", side=16), "eval": named("pictures", side=side, count=count)}
    training = {"batch_size": 8}
    return {
        "model": named("filters"),
        "loss": "torch.nn:MSELoss",
        "data": data,
        "training": training,
    } | others


def row_run(**others):
    return {"model": named("wide"), "data": {"train": named("rows")}} | others


def tasks_of(settings, **jobs):
    report = report_for_cluster(settings | {"cluster": {"jobs": jobs}})
    return {task.task: task.requirements[0] for task in report.tasks}


def test_evaluations_peak_is_that_of_plain_pytorch_beside_the_optimizers_state():
    def make_step():
        model, (x, y) = phase_models.wide(), (torch.ones(4096, 64), torch.zeros(4096).long())
        optimizer = torch.optim.AdamW(model.parameters())
        model(x[:2]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

        @torch.no_grad()
        def step():
            assert optimizer.state
            nn.functional.cross_entropy(model(x), y)

        return step

    data = {"train": named("rows"), "eval": named("rows", count=4096)}
    report = report_of(row_run(data=data, training={"batch_size": 4096}))
    assert report.evaluation_peak_bytes == pytest.approx(true_peak(make_step), rel=0.01)


def test_a_run_is_refused_if_only_evaluation_does_not_fit():
    report = report_of(picture_run(512), budget=500 * MIB)
    assert report.tightest.tightest.phases["training"] < 300 * MIB
    assert report.evaluation_peak_bytes > 2 * 8 * 24 * 512 * 512 * 4  # the ReLU's input and output
    assert report.does_not_fit_error().message.startswith("evaluation does not fit: worker:0")
    smaller = picture_run(512, training={"batch_size": report.max_batch_size})
    assert report_of(smaller, budget=500 * MIB).fits


def test_a_small_evaluation_set_does_not_fill_the_batch():
    assert report_of(picture_run(64, count=3)).evaluation_batch_size == 3
    assert report_of(picture_run(64, count=10), workers=2).evaluation_batch_size == 5


def test_workers_evaluate_beside_ddps_buckets_unless_there_is_an_evaluator():
    weights = 4 * sum(each.numel() for each in phase_models.filters().parameters())
    worker = tasks_of(picture_run(128, count=16), worker=["a*2"])["worker:1"]
    assert (worker.phase, worker.parts["gradient_buckets"]) == ("evaluation", weights)
    tasks = tasks_of(picture_run(128, count=16), worker=["a*2"], evaluator=["b"])
    assert "evaluation" not in tasks["worker:1"].phases
    without_adam = worker.parts["tensors"] - 2 * weights
    assert tasks["evaluator:0"].parts["tensors"] == pytest.approx(without_adam, abs=64)


def test_outputs_that_metrics_keep_count_for_every_example():
    run = picture_run(128, count=4000, metrics={"mean": named("mean_output")})
    report = report_of(run, budget=1024 * MIB)
    outputs_and_targets = 2 * 4000 * 128 * 128 * 4
    assert report.tightest.tightest.parts["metric_outputs"] >= 2 * outputs_and_targets
    assert report.remedies[0].startswith("no batch size fits")
    assert "training.eval_steps" in report.remedies[1]
    assert report_of(run | {"training": {"eval_steps": 4}}, budget=1024 * MIB).fits


def test_evaluation_data_that_is_not_here_is_a_warning():
    report = report_of(row_run(data={"train": named("rows"), "eval": named("absent")}))
    assert report.warnings[0].startswith("evaluation was traced with data.train, as data.eval")


def test_weights_that_are_read_from_a_file_are_held_twice_while_loading(tmp_path):
    torch.save({"weight": torch.zeros(1 << 16, 64)}, path := str(tmp_path / "body.pt"))
    run = row_run(model=named("pretrained", path=path), training={"batch_size": 2})
    report = report_of(run)
    assert (report.parameters, report.trainable_parameters) == ((64 << 16) + 6, 6)
    assert report.phase == "loading"
    measured = true_peak(lambda: lambda: phase_models.pretrained(path))
    assert report.tightest.tightest.parts["tensors"] == pytest.approx(measured, rel=0.01)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "collective",
    [
        "all_reduce",
        "all_gather",
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_to_all_single",
        "all_gather_object",
        "subgroup",
    ],
)
def test_a_model_with_a_collective_is_traced_as_one_of_the_workers(collective):
    run = {"model": named("WithCollective", collective=collective), "example": NUMBERS}
    report = report_of(run, workers=3)
    assert (report.method, report.layers[0].output_bytes) == ("trace", 32 * 3 * 256 * 4)
    assert not dist.is_initialized()


def test_sync_batch_norm_needs_what_batch_norm_does():
    plain, synchronised = (
        report_of(row_run(model=named("normalised", synchronised=each)), device="cuda", workers=2)
        for each in (False, True)
    )
    assert (synchronised.method, synchronised.peak_bytes) == ("trace", plain.peak_bytes)


@pytest.mark.parametrize(
    ("train", "collate", "step"),
    [
        ("damaged_rows", "drop_damaged", "plain_step"),
        ("rows", "drop_batch_with_zeros", "plain_step"),
        ("rows", "drop_damaged", "skip_zeros"),
        ("rows", "drop_damaged", "skip_two_of_three"),
    ],
)
def test_a_skipped_batch_is_replaced_by_one_that_trains(train, collate, step):
    data = {"train": named(train), "eval": named(train), "collate": named(collate)}
    report = report_of(row_run(data=data, step=named(step)))
    plain = report_of(row_run(step=named("plain_step")))
    assert report.peak_bytes == pytest.approx(plain.peak_bytes, abs=64)
    assert report.evaluation_peak_bytes and "not checked" not in str(report.warnings)


def test_a_step_that_skips_every_batch_gets_no_report():
    with pytest.raises(DlctlError, match="returned None for every batch"):
        report_of(row_run(step=named("skip_all")))
