"""These tests check the report's breakdowns against formulas, and its verdicts."""

import pytest
from torch import nn

from dlctl.errors import DlctlError, SettingError
from dlctl.memory.analysis import layers
from tests.memory import mlp_formulas, unusual_models
from tests.memory.mlp_formulas import SCALARS
from tests.memory.reports import NUMBERS, report_of, settings_of, shallow_settings, unusual_settings

MIB = 1 << 20


def dropping():
    return nn.Sequential(nn.Linear(10, 1000), nn.Dropout(), nn.Linear(1000, 2))


@pytest.mark.parametrize("name", mlp_formulas.CASES)
def test_the_split_by_type(name):
    expected, reported = zip(*mlp_formulas.compare(name).values(), strict=True)
    assert reported == pytest.approx(expected, abs=SCALARS)


def test_fixed_per_example_and_layer_bytes_of_a_small_mlp():
    report = report_of(mlp_formulas.run_file([10, 20, 27], 100), mode="inference")
    assert (report.parameters, report.fixed_bytes, report.per_example_bytes) == (787, 3148, 228)
    assert [(row.name, row.parameters, row.output_bytes) for row in report.layers[1:]] == [
        ("0", 220, 100 * 80),
        ("1", 567, 100 * 108),
    ]
    assert report_of(mlp_formulas.run_file([10, 20, 27], 1000)).per_example_bytes == 128 + 3 * 108


def test_a_dropout_mask_is_floats_on_a_cpu_and_bytes_on_cuda():
    def kept_by_dropout(device):
        run = {**mlp_formulas.run_file([10], 64), "model": f"{__name__}:dropping"}
        return report_of(run, device=device).layers[2].kept_bytes

    assert kept_by_dropout("cpu") == 64 * 1000 * (4 + 4)
    assert kept_by_dropout("cuda") == 64 * 1000 * (4 + 1)


def test_layers_and_timeline_add_up_to_the_peak():
    report = report_of(settings_of("u-net"))
    assert sum(report.by_type.values()) == report.peak_bytes
    for name, size in report.by_type.items():
        assert sum(row.by_type[name] for row in report.layers) == size
    assert max(sum(point.by_type.values()) for point in report.timeline) == report.peak_bytes


def test_fixed_and_per_example_bytes_predict_a_nearby_batch():
    report, nearby = (report_of(settings_of("cnn", {"batch_size": size})) for size in (64, 80))
    line = report.fixed_bytes + 80 * report.per_example_bytes
    assert line == pytest.approx(nearby.peak_bytes, rel=0.001)


def test_frozen_layers_have_no_gradients_no_state_and_nothing_to_cache():
    report = report_of(settings_of("frozen bert", cache={"default": "none"}))
    assert report.by_type["updater_state"] == pytest.approx(2 * 4 * 193 * 2, abs=SCALARS)
    block = next(row for row in report.layers if row.name == "bert.encoder.layer.0")
    assert (block.cache_mode, block.cache_note) == ("device", layers.FROZEN)
    assert any(text.startswith("cache.default saves nothing") for text in report.warnings)


def test_effective_modes():
    run = shallow_settings(1024, cache={"layers": {"1-4": "none", "6": "host", "8": "none"}})
    on_cpu, on_gpu = (report_of(run, device=device) for device in ("cpu", "cuda"))
    modes = {row.name: (row.cache_mode, row.cache_note) for row in on_cpu.layers}
    assert modes["2.0"] == ("none", "in the segment 1-4")
    assert modes["5"] == ("device", None)
    assert modes["6"] == ("device", layers.HOST_IS_DEVICE)
    useless = [text.split()[0] for text in on_cpu.warnings if "saves nothing" in text]
    assert useless == ["cache.layers.8"]  # one block alone keeps its input and its output
    assert next(row.cache_mode for row in on_gpu.layers if row.name == "6") == "host"
    assert (
        on_gpu.tasks[0].requirements[1].parts["offloaded"] == 2 * MIB
    )  # that input and that output


def test_several_workers_each_hold_gradient_buckets():
    alone, together = (
        report_of(mlp_formulas.run_file([10, 20], 2), workers=count) for count in (1, 3)
    )
    assert together.peak_bytes == alone.peak_bytes
    buckets = [
        task.requirements[0].parts.get("gradient_buckets")
        for task in (*alone.tasks, *together.tasks)
    ]
    assert buckets == [None] + [4 * alone.parameters] * 3


@pytest.mark.parametrize("name", ["tied", "pairs"])  # a peak that is linear, and one that is not
def test_the_largest_batch_is_the_last_that_leaves_the_headroom(name, fixed_baseline):
    def room_at(size):
        report = report_of(unusual_settings(name, size))
        return 900 * MIB - report.required_bytes - report.headroom_bytes

    largest = report_of(
        unusual_settings(name, 2), budget=900 * MIB, find_max_batch=True
    ).max_batch_size
    assert room_at(largest) >= 0 > room_at(largest + 1)


def test_verdicts_at_the_edge_of_the_budget(fixed_baseline):
    no_budget = report_of(settings_of("mlp"))
    assert (no_budget.fits, no_budget.budget_bytes, no_budget.max_batch_size) == (None, None, None)
    close = report_of(settings_of("mlp"), budget=no_budget.required_bytes)
    assert close.fits and close.warnings[0].startswith("a close fit")
    short = report_of(settings_of("mlp"), budget=no_budget.required_bytes - 1)
    assert short.fits is False and "1 B short" in short.does_not_fit_error().message


def test_a_model_larger_than_any_machine_is_reported_and_refused():
    model = {"factory": "torch.nn:Linear", "args": {"in_features": 64, "out_features": 1 << 34}}
    report = report_of({"model": model, "example": NUMBERS}, budget=1 << 36)
    assert (report.parameters, report.fits, report.max_batch_size) == (65 << 34, False, 0)
    assert report.remedies[0].startswith("no batch size fits")
    assert report.remedies[0].endswith("optimizer state take 16.3 TiB")  # 16 × 65 × 2^34 bytes


def line_of(text):
    with open(unusual_models.__file__) as source:
        return next(f"unusual_models.py:{n}" for n, line in enumerate(source, 1) if text in line)


def test_guesses_are_listed_with_their_lines():
    assumptions = "\n".join(report_of(unusual_settings("checks for nan")).assumptions)
    assert f"{line_of('isnan')} reads a value" in assumptions


def test_what_can_be_neither_traced_nor_run_names_the_line():
    with pytest.raises(DlctlError, match=f"{line_of('.numpy()')} calls .numpy") as raised:
        report_of({"model": "tests.memory.unusual_models:too_large_to_run", "example": NUMBERS})
    assert "real steps cannot stand in" in raised.value.hints[0]


def test_an_error_in_the_model_is_reported_with_torchs_message():
    with pytest.raises(
        DlctlError, match=r"unusual_models.py:\d+ raised .* shapes cannot be multiplied"
    ):
        report_of({"model": "tests.memory.unusual_models:wrong_width", "example": NUMBERS})


def test_a_model_that_cannot_be_built_names_its_line():
    with pytest.raises(DlctlError, match=f"cannot be built: .*{line_of('is_missing')} raised Mod"):
        report_of({"model": "tests.memory.unusual_models:broken", "example": NUMBERS})


def test_neither_data_nor_example_is_a_wrong_setting():
    with pytest.raises(SettingError, match="neither is example"):
        report_of({"model": "tests.memory.zoo:mlp"})
