"""Tests of the `dlctl memory-report` command's output and exit codes."""

import pytest

import dlctl as package
from tests.support.command import dlctl

MODEL = """
from torch import nn

def build():
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*blocks)
    model.add_module("[bold]<b>\\x1b[2J", nn.Linear(256, 10))
    return model
"""
RUN_FILE = """
model: model.py:build
example: [{shape: [256]}, {shape: [], dtype: int64}]
cache:
  layers: {}
"""
KEYS = """mode device batch_size parameters peak_bytes by_type fixed_bytes per_example_bytes
required_bytes headroom_bytes budget_bytes fits max_batch_size layers tasks assumptions"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    (tmp_path / "random.py").write_text("raise SystemExit('this is not the standard library')")
    return tmp_path


def report(folder, *arguments):
    return dlctl(
        "memory-report", folder / "run.yaml", *arguments, cwd=folder.parent, env={"COLUMNS": "80"}
    )


def test_the_table_ends_on_the_verdict_and_folds_blocks(folder):
    done = report(folder, "--budget", "2GiB", "--verify", "--html", folder / "page.html")
    assert done.code == 0, done
    *table, verdict, _, _, command = done.stdout.splitlines()
    assert verdict.startswith("Fits: worker:0 on localhost needs")
    assert command == f"  dlctl train {folder / 'run.yaml'}"
    assert "0-5 Sequential ×6" in done.stdout
    assert "in real steps; the prediction is" in done.stdout
    assert "[bold]<b>\\x1b[2J" in done.stdout
    assert max(len(line) for line in table if "page.html" not in line) <= 80
    assert "[bold]&lt;b&gt;" in (folder / "page.html").read_text()


def test_a_run_that_does_not_fit_is_exit_3_with_the_report_as_json_and_in_python(folder):
    options = {"batch_size": 400000, "device": "cuda", "budget": "3GiB"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = report(folder, *flags, "--json")
    assert done.code == 3, done
    assert set(KEYS.split()) <= set(done.json)
    assert (done.json["fits"], done.json["budget_bytes"]) == (False, 3 << 30)
    assert "and cuda:0 has 3.0 GiB free" in done.stderr
    assert f"it fits with --set training.batch_size={done.json['max_batch_size']}" in done.stderr
    assert package.memory_report(folder / "run.yaml", **options).to_json() == done.json


def test_a_dry_run_names_a_missing_argument_and_its_line(folder):
    (folder / "data.py").write_text("import only_on_the_hosts\ndef rows(count): ...")
    (folder / "run.yaml").write_text(RUN_FILE + "data: {train: data.py:rows}")
    done = dlctl("train", folder / "run.yaml", "--dry-run", cwd=folder.parent)
    assert done.code == 2, done
    assert "run.yaml:6: data.train: cannot call data.py:rows: missing" in done.stderr


def test_a_wrong_pattern_is_exit_2_with_its_line(folder):
    (folder / "run.yaml").write_text(RUN_FILE.replace("{}", '{"3.7": none}'))
    done = report(folder)
    assert done.code == 2
    assert "run.yaml:5: cache.layers.3.7: matches no layer\n  did you mean 3." in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget", "lots"], "lots is not a size"),
        (["--batch-size", "0"], "--batch-size"),
        (["--mode", "serving"], "--mode"),
        (["--html", "absent/page.html"], "cannot be written"),
    ],
)
def test_bad_usage(folder, arguments, words):
    done = report(folder, *arguments)
    assert (done.code, done.stdout) == (2, "")
    assert words in done.stderr
