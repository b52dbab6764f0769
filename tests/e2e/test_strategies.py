"""Strategies, data delivery and statistics where hosts differ, over real SSH."""

import json
import os
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.command import dlctl, events_of
from tests.support.lab import Lab
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.slow


def train(*settings, run_dir="out"):
    return ["train", "run.yaml", "--json", "--run-dir", run_dir, *(f"--set={s}" for s in settings)]


def test_exported_data_is_shipped_once_to_weighted_hosts_in_a_tree(lab, project, tmp_path):
    (project / "count.txt").write_text("37")
    (project / ".gitignore").write_text("count.txt")
    settings = [
        "cluster={jobs: {worker: [h1*2, h2]}, hosts: {h2: {weight: 4}}}",
        "data.train={factory: sets.py:on_the_launcher, args: {path: count.txt}}",
        *("data.delivery=export", "data.partition=weighted"),
        "strategy={kind: parameter-averaging, averaging_frequency: 1}",
    ]
    here = {"ONLY_HERE": str(project), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    for name, depth in ("first", 2), ("again", 1):
        arguments = train(*settings, f"strategy.aggregation_depth={depth}", run_dir=name)
        outcome = lab.dlctl(*arguments, "--no-memory-check", cwd=project, env=here)
        assert outcome.code == 0, outcome
        weights = load_file(project / name / "model.safetensors")
        assert_same_weights(weights, train_plainly(nets.mlp, sets.numbered(), 12))
        shipped = [event["shipped_bytes"] for event in events_of(project / name, "data")]
        assert [size > 0 for size in shipped] == [name == "first"] * 2
    examples = {e["task"]: e["examples"] for e in events_of(project / "again", "status")}
    assert examples == {"worker:0": 2 * (3 * 2 + 1), "worker:1": 2 * 3 * 2, "worker:2": 2 * 3 * 8}
    assert not (project / "again/code/count.txt").exists()
    assert lab.agent_folders() == list(tmp_path.glob("cache/dlctl/agents/*")) == []


def test_examples_that_cannot_be_exported_are_named(project):
    settings = ["data.train=sets.py:objects", "data.delivery=export"]
    outcome = dlctl(*train(*settings), "--no-memory-check", cwd=project)
    assert (outcome.code, "of type object, which cannot be exported" in outcome.stderr) == (2, True)


def test_statistics_of_a_slow_host_whose_clock_is_off(project, tmp_path):
    shifted = ["unshare", "--time", "--monotonic", "5000", "--fork", "--kill-child"]
    can_shift = (
        os.geteuid() == 0
        and shutil.which("unshare")
        and not os.system(" ".join([*shifted, "true"]))
    )
    settings = [
        "name=a+b",
        "step={factory: nets.py:slow_step, args: {rank: '1', seconds: 0.2}}",
        *("data.eval=sets.py:points", "stats=true", "tensorboard=true"),
        "metrics={'<b>': nets.py:padding}",
    ]
    with Lab(tmp_path / "lab", hosts=["h1"]) as lab:
        lab.add_host("h2", prefix=shifted if can_shift else ())
        outcome = lab.dlctl(*train(*settings), "--hosts=h1,h2", "--no-memory-check", cwd=project)
    assert outcome.code == 0, outcome
    out = project / "out"
    finding, remedy, *_ = outcome.json["advice"]
    assert finding.startswith("h2 is ") and finding in outcome.stderr
    assert "data.partition=weighted" in remedy

    (out / "report.html").unlink()
    with (out / "events.jsonl").open("a") as events:
        events.write('{"time": 1, "ty')
    written = dlctl("report", "out", "--json", cwd=project).json
    assert written == {"report": str(out / "report.html"), "trace": str(out / "trace.json")}
    page = (out / "report.html").read_text()
    assert "eval_&lt;b&gt;" in page and "<b>" not in page and "http" not in page
    assert page.count(">worker:1</text>") == 2

    trace = json.loads((out / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in trace if e["name"] == "thread_name"}
    spans = [(names[e["tid"]], e["name"], e["ts"], e["dur"]) for e in trace if e["ph"] == "X"]
    long = [span for span in spans if span[3] > 150_000 and span[1] in ("compute", "waiting")]
    found = Counter(span[:2] for span in long)
    assert found["worker:1", "compute"] == 10 and found["worker:0", "waiting"] >= 8
    [slow_steps, waits] = (
        [s[2] for s in long if s[:2] == each]
        for each in [("worker:1", "compute"), ("worker:0", "waiting")]
    )
    assert min(abs(slow_steps[3] - wait) for wait in waits) < 100_000, "the clocks are aligned"

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("eval_loss")] == [5, 10]
    assert board.Scalars("eval_loss")[-1].value == pytest.approx(
        outcome.json["metrics"]["eval_loss"]
    )
    assert board.Scalars("learning_rate")[-1].value == pytest.approx(0.1)


def test_report_on_no_run(project):
    outcome = dlctl("report", "nowhere", cwd=project)
    assert (outcome.code, "nowhere is not a run folder" in outcome.stderr) == (2, True)
