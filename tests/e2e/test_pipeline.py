"""Tests of the features for CI: --require, and GitHub's summary and annotations."""

import json
import os
import re

from tests.support.command import dlctl, events_of, start


def in_actions(project):
    return {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(project.parent / "summary.md")}


def test_a_missed_requirement_is_exit_5_and_the_model_is_kept(project):
    flags = ["--require=loss<9", "--require=loss <= 1e-3", "--require=los>0", "--no-memory-check"]
    outcome = dlctl(
        "train", "run.yaml", "--json", "--run-dir=out", *flags, cwd=project, env=in_actions(project)
    )
    assert (outcome.code, outcome.json["status"]) == (5, "succeeded")
    assert (project / "out/model.safetensors").exists()
    missed, absent = re.findall(r"(?m)^::error::(.*)", outcome.stderr)
    assert missed == f"--require loss <= 1e-3: loss is {outcome.json['metrics']['loss']:.9g}"
    assert absent.endswith("the run has no los%0Adid you mean loss?")
    assert "loss &lt;= 1e-3" in (project.parent / "summary.md").read_text()
    assert "<h3>dlctl: failed</h3>" in (project.parent / "summary.md").read_text()
    assert dlctl("attach", "out", cwd=project).code == 5


def test_the_best_weights_metrics_can_be_required_and_are_shown(project):
    """The worst epoch is kept as the best here, so its metrics differ from the last one's."""
    flags = ["--set=data.eval=sets.py:points", "--set=checkpoint.best={metric: loss, mode: max}"]
    flags += ["--require=best.eval_loss>0", "--require=best.loss<0", "--no-memory-check"]
    outcome = dlctl("train", "run.yaml", "--json", *flags, cwd=project)
    best, run = outcome.json["best"], outcome.json["run_dir"]
    assert (outcome.code, best["metric"], best["step"]) == (5, "loss", 10)
    assert best["value"] == best["metrics"]["loss"] > outcome.json["metrics"]["loss"]
    assert best["metrics"]["eval_loss"] > outcome.json["metrics"]["eval_loss"]
    assert outcome.json["error"]["message"].endswith(f"best.loss is {best['value']:.9g}")
    assert "--weights best" in outcome.stderr
    assert dlctl("status", run, "--json", cwd=project).json["best"] == best
    assert re.search(r"best .*eval_loss.*step 10", dlctl("status", run, cwd=project).stdout)
    assert "best.loss" in dlctl("runs", cwd=project).stdout


def test_a_reader_that_closes_the_pipe_does_not_end_the_run(project):
    """This is `dlctl train -v 2>&1 | head -1`."""
    reader, writer = os.pipe()
    flags = ["--run-dir=out", "--no-memory-check", "-v"]
    with start("train", "run.yaml", *flags, cwd=project, output=writer) as process:
        os.close(writer)
        with open(reader) as output:
            assert output.readline()
        assert process.wait(200) == 0
    assert events_of(project / "out", "end")[0]["status"] == "succeeded"


def test_a_wrong_spec_is_annotated_on_its_line(project):
    (project / "run.yaml").write_text("model: nets.py:mlp\n'\\n::add-mask::a': 1\n")
    outcome = dlctl("train", "run.yaml", cwd=project, env=in_actions(project))
    stop, *_, resume, annotation = outcome.stderr.splitlines()
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
    assert annotation.startswith("::error file=run.yaml,line=2::run.yaml:2: ")


def test_cluster_show_and_schema(project):
    (project / "hosts").write_text("me@a slots=2")
    table = dlctl("cluster", "show", "hosts", cwd=project).stdout.splitlines()
    assert table[2].split() == ["worker:1", "1", "me@a", "user", "me"]
    config = dlctl(
        "cluster", "show", "hosts", "--format=tf-config", "--task=/job:worker/task:1", cwd=project
    )
    assert config.json == {
        "cluster": {"worker": ["a", "a"]},
        "task": {"type": "worker", "index": 1},
    }
    absent = dlctl("cluster", "show", "run.yaml", "--format=pbtxt", "--task=worker:1", cwd=project)
    assert (absent.code, "has no worker:1" in absent.stderr) == (2, True)
    (project / "slurm.yaml").write_text("slurm: {nodes: 2, partition: gpu}")
    assert (
        "slurm: nodes 2, partition gpu"
        in dlctl("cluster", "show", "slurm.yaml", cwd=project).stdout
    )
    assert "jobs" in json.loads(dlctl("schema", "cluster", cwd=project).stdout)["required"]
