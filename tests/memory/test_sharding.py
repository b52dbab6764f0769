"""The memory report traces the sharded step, chooses the least sharding, and refuses bad input."""

import pytest
import torch
from torch import nn

from dlctl.errors import SettingError
from tests.memory.reference_fsdp import true_sharded_peaks
from tests.memory.reports import NUMBERS, report_of, sharded_report

pytestmark = [pytest.mark.sharding, pytest.mark.usefixtures("fixed_baseline")]

MIB, GIB = 1 << 20, 1 << 30
WIDTH, DEPTH = 4096, 16
WEIGHT_BYTES = 4 * (DEPTH * WIDTH * WIDTH + 2 * 64 * WIDTH)
"""The weights of `wide`, about 1 GiB. Training with Adam takes four times that."""


def wide():
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Tanh()) for _ in range(DEPTH))
    return nn.Sequential(nn.Linear(64, WIDTH, False), *blocks, nn.Linear(WIDTH, 64, False))


def wide_report(over="none", *, training=None, sharding=None, **options):
    settings = {
        "model": f"{__name__}:wide",
        "example": NUMBERS,
        "training": {"batch_size": 8, **(training or {})},
        "sharding": {"over": over, **(sharding or {})},
    }
    return report_of(settings, **{"device": "cuda", "workers": 4, "per_host": 2, **options})


@pytest.mark.processes
@pytest.mark.parametrize(
    ("mesh", "over"), [((2,), "all"), pytest.param((2, 2), "host", marks=pytest.mark.slow)]
)
def test_the_peak_is_that_of_hand_written_fsdp2(mesh, over):
    workers, runs, predicted = torch.Size(mesh).numel(), [], []
    for name, precision, dtype in [
        ("nn.Transformer", "fp32", None),
        ("llama", "bf16", torch.bfloat16),
    ]:
        training = {"batch_size": 1, "precision": precision}
        report = sharded_report(name, workers, training, over, per_host=2)
        assert report.method == "trace"
        runs.append((name, 1, report.sharding.layers, dtype))
        predicted.append(report.peak_bytes)
    assert predicted == pytest.approx(true_sharded_peaks(runs, mesh), rel=0.03)


def test_real_steps_confirm_the_trace_of_a_recomputed_sharded_step():
    settings = {"cache": {"default": "none"}, "sharding": {"over": "all"}, "example": NUMBERS}
    settings |= {"model": f"{__name__}:small", "training": {"batch_size": 2048, "accumulate": 2}}
    report = report_of(settings, workers=3, verify=True)
    assert report.peak_bytes == pytest.approx(report.measured_peak_bytes, rel=0.01)


@pytest.mark.parametrize(("over", "shards"), [("host", 2), ("all", 4)])
def test_each_worker_holds_its_share_of_the_state_and_a_few_gathered_layers(over, shards):
    report = wide_report(over)
    assert (report.sharding.shards, len(report.sharding.layers)) == (shards, DEPTH)
    assert report.by_type["parameters"] == WEIGHT_BYTES // shards
    assert report.by_type["updater_state"] == pytest.approx(2 * WEIGHT_BYTES / shards, rel=1e-4)
    layer = 4 * WIDTH * WIDTH
    assert layer < report.peak_bytes - 4 * WEIGHT_BYTES / shards < 5 * layer
    assert "gradient_buckets" not in report.tasks[0].requirements[0].parts


def test_only_the_layers_that_are_named_are_gathered_one_at_a_time():
    report = wide_report("all", sharding={"layers": ["1-4"]})
    assert sorted(report.sharding.layers) == ["1", "2", "3", "4"]
    assert report.peak_bytes > wide_report("all").peak_bytes


def test_a_host_is_charged_for_one_whole_copy_while_the_model_is_built():
    ram = wide_report("all").tasks[0].requirements[1]
    assert ram.phase == "loading"
    assert 2 * ram.parts["model_being_built"] == pytest.approx(WEIGHT_BYTES, rel=0.05)


def test_offloading_moves_the_state_to_ram():
    report = wide_report("all", sharding={"offload": True})
    assert report.peak_bytes < 6 * 4 * WIDTH * WIDTH
    assert report.tasks[0].requirements[1].parts["offloaded"] >= WEIGHT_BYTES


@pytest.mark.parametrize(
    ("gib", "over", "fits"),
    [(9, "none", True), (6, "host", True), (4, "all", True), (2, "all", False)],
)
def test_auto_takes_the_least_sharding_that_fits_and_says_which(gib, over, fits):
    report = wide_report("auto", budget=gib * GIB)
    assert (report.sharding.over, report.fits) == (over, fits)
    assert report.to_json()["sharding"]["summary"].startswith(f"over: {over}, the ")


def test_the_fewest_workers_that_fit_agree_with_traces_of_that_many():
    options = {"budget": int(3.1 * GIB), "per_host": 1}
    fewest = wide_report("all", workers=8, **options).sharding.min_workers
    assert 1 < fewest < 8
    assert wide_report("all", workers=fewest, **options).fits
    assert not wide_report("all", workers=fewest - 1, **options).fits


@pytest.mark.parametrize(("spare", "fewest"), [(MIB, 1), (-MIB, 2)])
def test_a_run_may_shrink_to_one_worker_if_it_fits_there_unsharded(spare, fewest):
    training = {"precision": "bf16"}
    budget = wide_report(training=training, workers=1, per_host=1).required_bytes + spare
    assert wide_report("all", training=training, budget=budget).sharding.min_workers == fewest


def test_the_report_suggests_the_least_sharding_that_fits():
    needed = wide_report("host").required_bytes
    [remedy] = wide_report(budget=needed + MIB).remedies
    assert (
        remedy
        == f"it fits with --set sharding.over=host ({needed / GIB:.1f} GiB on each of 4 GPUs)"
    )
    assert "sharding.over=all (" in wide_report(budget=needed - 400 * MIB).remedies[0]


def test_the_report_combines_sharding_with_other_changes_or_offloads():
    [remedy] = wide_report(training={"batch_size": 16384}, budget=4 * GIB).remedies
    assert remedy.startswith("it fits with --set sharding.over=all --set ")
    [remedy] = wide_report(workers=1, per_host=1, budget=3 * GIB).remedies
    assert "--set sharding.over=host --set sharding.offload=true" in remedy
    assert (
        "memory-report --workers" in wide_report(device="cpu", workers=1, budget=GIB).remedies[-1]
    )


class Unruly(nn.Linear):
    def __init__(self, flaw):
        super().__init__(64, 64)
        self.flaw = flaw

    def forward(self, inputs):
        if self.flaw == "assigns":
            self.weight.data = self.weight.data.renorm(2, 0, 1)
        elif self.flaw == "overwrites":
            self.flaw = None  # It does so only for its first batch.
            self.bias.data.fill_(1)
        elif self.flaw == "fp32 region":
            with torch.autocast("cpu", enabled=False):
                return super().forward(inputs.float())
        return super().forward(inputs)


def penalized(model, batch):
    return model(batch[0]).sum() + sum(each.square().sum() for each in model.parameters())


class Assigning(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data = each.data - each.grad


class Lars(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.sub_(each.grad, alpha=each.data.norm().item())


def small(flaw=None):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(3)))
    if flaw == "lazy":
        model[1][0] = nn.LazyLinear(64)
    elif flaw == "tied":
        model[1][0].weight = model[0][0].weight
    elif flaw == "dtypes":
        model[1].extra = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    elif flaw == "sparse":
        model[1][0].table = nn.Embedding(4, 4, sparse=True)
    elif flaw in ("assigns", "overwrites", "fp32 region"):
        model[1][0] = Unruly(flaw)
    elif flaw == "barrier":
        torch.distributed.barrier()
    return model


class FlatSgd(torch.optim.SGD):
    """An optimizer that mixes ordinary tensors into its update."""

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.add_(each.grad * torch.ones(each.shape))


class Factored(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["rows"] = torch.zeros(len(each), 1, 1)


@pytest.mark.parametrize(
    ("flaw", "settings", "key", "message"),
    [
        (None, {"layers": "blocks.*"}, "sharding", "blocks.* matches no layer"),
        (None, {"layers": ["*.1"]}, "sharding", "matches no layer that has weights"),
        ("tied", {"layers": [1]}, "sharding", "1 cannot be sharded alone, as its 0.weight is tied"),
        ("lazy", {}, "sharding", "1.0 is lazy"),
        ("dtypes", {}, "sharding", "1 trains weights of several dtypes"),
        ("sparse", {}, "sharding", "1.0.table has sparse gradients"),
        ("assigns", {}, "sharding", "the forward pass changes 1.0.weight"),
        ("overwrites", {}, "sharding", "the forward pass changes a weight"),
        ("fp32 region", {"training": {"precision": "bf16"}}, "training", "in half precision"),
        (None, {"step": f"{__name__}:penalized"}, "sharding", "while that layer is not running"),
        (None, {"optimizer": f"{__name__}:Assigning"}, "optimizer", "assigning to .data"),
        (None, {"optimizer": f"{__name__}:Lars"}, "optimizer", "only this worker's rows"),
        ("barrier", {}, "model", "its factory waits for other workers"),
        (None, {"optimizer": f"{__name__}:FlatSgd"}, "optimizer", "FlatSgd cannot update sharded"),
        (None, {"optimizer": f"{__name__}:Factored"}, "optimizer", "its rows is not shaped like"),
        (None, {"optimizer": "torch.optim:Adafactor"}, "optimizer", "Adafactor cannot"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_a_remedy(flaw, settings, key, message):
    run = {
        "model": {"factory": f"{__name__}:small", "args": {"flaw": flaw}},
        "example": NUMBERS,
        "sharding": {"over": "all", "layers": settings.get("layers", "auto")},
        **{key: value for key, value in settings.items() if key != "layers"},
    }
    with pytest.raises(SettingError) as refusal:
        report_of(run, workers=2)
    assert message in refusal.value.message
    assert refusal.value.message.startswith(key) and refusal.value.hints
