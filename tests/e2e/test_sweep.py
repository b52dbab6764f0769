"""Tests `dlctl sweep` with real runs."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.support.shared_hosts import SharedHosts

pytestmark = pytest.mark.slow

SCRIPT = """
import argparse, json, os, time
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--gate")
args = parser.parse_args()
while args.x > 1 and not os.path.exists(args.gate):
    time.sleep(0.05)
print(json.dumps({"distance": 1 / args.x}), file=open(os.environ["DLCTL_METRICS"], "a"))
"""


def folders(result):
    return [Path(run["run_dir"]) for run in result["runs"]]


@pytest.fixture
def script(tmp_path):
    (project := tmp_path / "script").mkdir()
    (project / "a.py").write_text(SCRIPT)
    return project


def test_each_variant_is_an_ordinary_run_and_one_that_diverges_stops_no_other(lab, project):
    sweep = ["sweep", "run.yaml", "--hosts=h1,h2", "--vary=optimizer.args.lr=0.01,3e38,0.2"]
    outcome = lab.dlctl(*sweep, "--json", cwd=project)
    assert outcome.code == 0, outcome
    runs, (slow, _, fast) = outcome.json["runs"], folders(outcome.json)
    assert [(run["overrides"], run["status"]) for run in runs] == [
        (["optimizer.args.lr=0.01"], "succeeded"),
        (["optimizer.args.lr=3e38"], "failed"),
        (["optimizer.args.lr=0.2"], "succeeded"),
    ]
    assert runs[2]["metrics"]["loss"] < runs[0]["metrics"]["loss"]
    assert outcome.json["best"] == str(fast) and "with optimizer.args.lr=0.2" in outcome.stderr
    plain = train_plainly(
        nets.mlp, sets.points(), 4, optimizer=lambda p: torch.optim.SGD(p, lr=0.2)
    )
    assert_same_weights(load_file(fast / "model.safetensors"), plain)
    hosts = [event for each in folders(outcome.json) for event in events_of(each, "host")]
    assert {event["host"] for event in hosts} == {"h1", "h2"}
    assert [event["shipped_bytes"] for event in hosts] == [0, 0, 0]

    before = [events_of(each) for each in folders(outcome.json)]
    (project / "result.json").write_text(outcome.stdout)
    again = lab.dlctl(*sweep, "--json", "--metric=loss", "--mode=max", cwd=project)
    assert again.json["best"] == str(slow)
    wrong = lab.dlctl(*sweep, "--metric=los", cwd=project)
    assert (wrong.code, "they have loss" in wrong.stderr) == (2, True), wrong
    assert [events_of(each) for each in folders(outcome.json)] == before
    listed = lab.dlctl("runs", f"--tag={outcome.json['tag']}", "--json", cwd=project).json
    assert len(listed) == 3


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--vary=training.batch_sise=1,2"], 2, "did you mean batch_size"),
        (["--vary=training.batch_size=4,0"], 2, "variant with training.batch_size=0"),
        (["--vary=optimizer.args.lr=0.1,-1"], 2, "variant with optimizer.args.lr=-1"),
        (["--vary=training.seed=1,2", "--budget=1MiB"], 3, "variant with training.seed="),
        (["--vary=training.seed=1,2", "--hosts-per-run=3"], 2, "the cluster has 2 hosts"),
    ],
)
def test_a_wrong_variant_is_refused_before_anything_runs(lab, project, flags, code, words):
    outcome = lab.dlctl("sweep", "run.yaml", "--hosts=h1,h2", *flags, cwd=project)
    assert (outcome.code, words in outcome.stderr) == (code, True), outcome
    assert not (project / "runs").exists()


def test_ctrl_c_stops_all_and_the_same_command_goes_on(lab, script, tmp_path):
    sweep = ["sweep", "a.py", "--hosts=h1,h2", "--vary=x=1,2,4,3", "--json"]
    sweep += ["--", "--gate", tmp_path / "gate"]
    process = lab.start(*sweep, cwd=script)
    wait_until(
        lambda: sum(bool(events_of(each, "started")) for each in script.glob("runs/a-*")) == 3
    )
    process.send_signal(signal.SIGINT)
    stopped = command.finish(process)
    assert stopped.code == 130, stopped
    assert [run["status"] for run in stopped.json["runs"]] == ["succeeded", *["stopped"] * 3]
    wait_until(lambda: not lab.processes(), 10, "all processes to end")

    (tmp_path / "gate").touch()
    outcome = lab.dlctl(*sweep, cwd=script)
    assert [run["metrics"] for run in outcome.json["runs"]] == [
        {"distance": 1 / x} for x in (1, 2, 4, 3)
    ]
    assert [len(events_of(each, "started")) for each in folders(outcome.json)] == [1, 2, 2, 1]
    assert outcome.json["best"] == outcome.json["runs"][2]["run_dir"]


def test_a_detached_sweep_goes_on_and_the_same_command_watches_it(lab, script, tmp_path):
    sweep, arguments = (
        ["sweep", "a.py", "--hosts=h1", "--vary=x=1,2,4"],
        ["--", "--gate", tmp_path / "gate"],
    )
    assert lab.dlctl(*sweep, "--detach", *arguments, cwd=script).code == 0
    wait_until(
        lambda: sum(bool(events_of(each, "started")) for each in script.glob("runs/a-*")) == 2
    )
    terminal = lab.in_terminal(*sweep, *map(str, arguments), cwd=script)
    assert any("1 succeeded, 1 running, 1 waiting" in screen for screen in terminal.screens())
    (tmp_path / "gate").touch()
    assert (terminal.finish(), "best: distance 0.25 with x=4" in terminal.screen) == (0, True)
    assert [len(events_of(each, "started")) for each in script.glob("runs/a-*")] == [1, 1, 1]


@pytest.mark.parametrize(("flags", "tasks"), [([], 1), (["--gpus=2"], 2)])
def test_as_many_variants_run_at_once_as_there_are_gpus_for(tmp_path, flags, tasks):
    with SharedHosts(tmp_path / "lab") as hosts:
        sweep = ["sweep", "a.py", f"--cluster={hosts.spec()}", "--vary=name=a,b,c,d,e", *flags]
        arguments = [hosts.shared, "{name}", hosts.shared / "end-all"]
        process = hosts.start(*sweep, "--json", "--", *arguments, cwd=hosts.project)
        wait_until(lambda: len(hosts.starts()) == 4, 90)
        hosts.release("all")
        outcome = command.finish(process)
        assert [run["status"] for run in outcome.json["runs"]] == ["succeeded"] * 5, outcome
        assert sorted(each[0] for each in hosts.starts()) == sorted("abcde" * tasks)
        assert "SHARED" not in {each[2] for each in hosts.starts()}


def test_sweeps_stay_apart_and_stop_reaches_a_waiting_variant_or_a_whole_sweep(script, tmp_path):
    def dlctl(*arguments):
        outcome = command.dlctl(*arguments, cwd=script)
        assert outcome.code == 0, outcome
        return outcome

    def sweep(values, *flags):
        arguments = ["--", "--gate", tmp_path / "gate"]
        return dlctl("sweep", "a.py", f"--vary=x={values}", "--json", *flags, *arguments).json

    def status(folder):
        return dlctl("status", folder, "--json").json["status"]

    first = sweep("2,3,4", "--detach")
    try:
        running, skipped, last = folders(first)
        wait_until(lambda: events_of(running, "started"))
        assert sweep("0.5,1")["tag"] == first["tag"]
        assert (status(skipped), status(last)) == ("waiting", "waiting")
        dlctl("stop", skipped)
        wait_until(lambda: events_of(skipped, "end"))
        dlctl("stop", running)
        wait_until(lambda: events_of(last, "started"))
        dlctl("stop", first["tag"])
        assert [status(each) for each in folders(first)] == ["stopped"] * 3
        assert not events_of(skipped, "started")
    finally:
        (tmp_path / "gate").touch()


def test_an_edited_script_or_config_is_trained_anew_and_require_counts(script):
    (script / "t").write_text('#!/bin/sh\ncat "$1" >> "$DLCTL_METRICS"\n')
    (script / "t").chmod(0o755)

    def sweep(*flags):
        arguments = ["t", "--no-python", "--json", *flags, "--", "figures.json"]
        return command.dlctl("sweep", *arguments, cwd=script)

    (script / "figures.json").write_text('{"epoch": 3, "val_loss": 1}\n')
    missed = sweep("--vary=x=1", "--vary=y=1", "--require=val_loss<0.7")
    assert (missed.code, "no variant has met --require" in missed.stderr) == (5, True), missed
    (script / "figures.json").write_text('{"epoch": 3, "val_loss": 0.5}\n')
    met = sweep("--vary=x=1", "--vary=y=1", "--require=val_loss<0.7")
    assert (met.code, "best: val_loss 0.5" in met.stderr) == (0, True), met
    more = sweep("--vary=y=1", "--vary=x=1,2")
    assert (more.json["tag"], folders(more.json)[0]) == (met.json["tag"], folders(met.json)[0])
    assert "1 variant had ended before" in more.stderr


def test_a_learning_rate_that_the_scheduler_overwrites_is_refused(project):
    scheduler = "{factory: 'torch.optim.lr_scheduler:OneCycleLR', interval: step}"
    flags = [f"--set=scheduler={scheduler}", "--vary=optimizer.args.lr=0.1,0.2"]
    outcome = command.dlctl("sweep", "run.yaml", *flags, cwd=project)
    assert (outcome.code, "vary scheduler.args.max_lr" in outcome.stderr) == (2, True), outcome
