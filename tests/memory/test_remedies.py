"""These tests apply each remedy as a user would paste it, and check that the run then fits."""

import re

import pytest

from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.parse.yaml_io import dump_yaml
from tests.memory.reports import NUMBERS, report_of, shallow_settings

MIB = 1 << 20
WIDTH = 1 << 15
WEIGHTS = 4 * WIDTH * WIDTH
pytestmark = pytest.mark.usefixtures("fixed_baseline")


def heavy(optimizer="AdamW", batch_size=2, **args):
    """Return a run that is nearly all one weight of 4 GiB."""
    return {
        "model": {"factory": "tests.memory.phase_models:wide", "args": {"width": WIDTH}},
        "example": NUMBERS,
        "optimizer": {"factory": f"torch.optim:{optimizer}", "args": args},
        "training": {"batch_size": batch_size},
    }


@pytest.fixture
def remedies(tmp_path):
    def checked(run, **options):
        (tmp_path / "run.yaml").write_text(dump_yaml(run))
        report = report_of(run, **options)
        assert report.fits is False
        found = [re.findall(r"--set (\S+)", line) for line in report.remedies]
        for overrides in found:
            changed = load_run_file(tmp_path / "run.yaml", overrides=overrides).config.to_data()
            assert report_of(changed, **options).fits, overrides
        return [" ".join(overrides) for overrides in found]

    return checked


@pytest.mark.parametrize(
    ("device", "run", "remedy"),
    [
        ("cpu", heavy(), "optimizer.args.fused=true"),
        ("cuda", heavy(foreach=True), "optimizer.args.fused=true optimizer.args.foreach=false"),
    ],
)
def test_a_fused_optimizer_is_named_where_the_update_is_the_peak(remedies, device, run, remedy):
    assert remedies(run, device=device, budget=int(4.7 * WEIGHTS)) == [remedy]


def test_changes_are_combined_where_none_is_enough(remedies):
    [remedy] = remedies(heavy(batch_size=1 << 16), budget=int(4.7 * WEIGHTS))
    assert remedy.startswith("optimizer.args.fused=true training.batch_size=")


def test_accumulation_keeps_the_examples_of_an_update_and_precision_is_tried(remedies):
    run = shallow_settings(3 << 15)
    found = remedies(run, device="cuda", budget=report_of(run, device="cuda").required_bytes - MIB)
    size, steps = re.fullmatch(
        r"training.batch_size=(\d+) training.accumulate=(\d+)", found[1]
    ).groups()
    assert int(size) * int(steps) == 3 << 15
    assert "training.precision=bf16" in found and "cache.default=auto" in found


def test_accumulation_is_given_up_where_it_holds_a_second_gradient(remedies):
    run = heavy(fused=True) | {"training": {"batch_size": 1, "accumulate": 4}}
    assert remedies(run, budget=int(4.7 * WEIGHTS)) == ["training.accumulate=1"]


def test_where_nothing_fits_the_report_says_what_was_tried():
    run = shallow_settings(
        2, example=[{"shape": [1 << 20, 128]}, {"shape": [10], "dtype": "int64"}]
    )
    verdict, _ = report_of(run, budget=640 * MIB).remedies
    assert verdict.startswith("no batch size fits, even with activation checkpointing")
    assert "a fused optimizer" in verdict and "mixed precision" in verdict
