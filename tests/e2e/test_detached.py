"""Tests runs that outlive their terminal, and the commands that control them."""

import os
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, command, wait_until
from tests.support.lab import Lab
from tests.support.live_run import COUNTING, LiveRun
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.slow


def test_without_failover_a_detached_run_waits_for_a_supervisor(lab, project):
    run = LiveRun(
        lab,
        project,
        COUNTING | {"checkpoint": {"every": 10, "keep": 1}, "recovery": {"failover": False}},
    )
    started = run.dlctl(*run.train, "--hosts=h1,h2", "--detach")
    assert (started.code, started.json["status"]) == (0, "running"), started
    run.wait_for_steps()
    refused = run.dlctl("train", "--resume", "out", "--no-memory-check")
    assert (refused.code, "out is running" in refused.stderr) == (4, True)

    run.kill_supervisor()
    assert run.dlctl("train", "--resume=out", "--hosts=localhost").code == 4
    last_step = run.events("progress")[-1]["step"]
    time.sleep(6)  # an attached run would have stopped by now
    unsupervised = run.dlctl("status", "out", "--json").json
    assert (unsupervised["status"], unsupervised["steps"] > last_step + 50) == ("running", True)
    assert all(len(list(each.glob("checkpoints/*"))) <= 3 for each in lab.agent_folders())
    os.kill(run.pid_of("worker:0"), signal.SIGKILL)
    wait_until(lambda: run.dlctl("status", "out", "--json").json["status"] == "waiting")
    with run.folder.joinpath("events.jsonl").open("a") as events:
        events.write('{"time": 1, "ty')

    leaving, staying = (run.start("attach", "out", "--json") for _ in range(2))
    run.wait_for_steps(1)
    leaving.send_signal(signal.SIGINT)
    assert command.finish(leaving).json["status"] == "running"
    run.wait_for_steps(1)
    run.end_mark.touch()
    outcome = command.finish(staying)
    assert (outcome.code, outcome.json["restarts"]) == (0, 1), outcome
    assert [event["term"] for event in run.events("supervisor")] == [1, 2, 3]
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_nothing_left()

    offsets = [(event["host"], *event["spool"]) for event in run.events() if "spool" in event]
    assert len(set(offsets)) == len(offsets)
    logged = run.dlctl("logs", "out", "--task", "worker:0").stdout.splitlines()
    steps = [int(line.split()[1]) for line in logged if line.endswith("generation 0")]
    assert steps == list(range(1, len(steps) + 1)) and len(steps) >= unsupervised["steps"]
    assert len(list(run.folder.glob("checkpoints/*"))) == 1
    assert "example: null" not in (run.folder / "run.yaml").read_text()


def test_ctrl_c_then_resume_elsewhere_with_new_code(lab, project):
    run = LiveRun(lab, project, COUNTING, "runs/first")
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()
    launcher.send_signal(signal.SIGINT)
    stopped = command.finish(launcher)
    assert (stopped.code, stopped.json["status"]) == (130, "stopped")
    run.assert_nothing_left()
    assert [each["status"] for each in run.dlctl("runs", "--json").json] == ["stopped"]

    resume = ["train", "--resume=first", "--no-memory-check", "--hosts=localhost", "--json"]
    stored = (run.folder / "run.yaml").read_text()
    assert run.dlctl(*resume, "--set=training.seed=1").code == 2
    (project / "nets.py").write_text((project / "nets.py").read_text().replace("odd", "uneven"))
    changed = run.dlctl(*resume, "--update-code")
    assert (changed.code, "uneven is missing" in changed.stderr) == (2, True), changed
    assert "uneven" not in (run.folder / "code/nets.py").read_text()
    assert (run.folder / "run.yaml").read_text() == stored
    assert run.dlctl("status", "first", "--json").json["status"] == "stopped"

    shutil.copy(run.folder / "code/nets.py", project)
    (project / "new.txt").touch()
    outcome = run.dlctl(
        *resume, "--update-code", f"--set=training.steps={stopped.json['steps'] + 3}"
    )
    assert (outcome.code, (run.folder / "code/new.txt").exists()) == (0, True), outcome
    assert run.events("plan")[-1]["start"]["step"] == stopped.json["steps"]
    run.assert_each_example_counted_once_an_epoch(outcome.json)


def test_a_second_ctrl_c_stops_at_once_and_clean_removes_what_is_left(tmp_path, project):
    with Lab(tmp_path / "lab", hosts=["h1"]) as lab:
        settings = {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 10**6}}
        run = LiveRun(lab, project, settings | {"data.train.args.count": 10**5})
        launcher = run.start(*run.train, "--hosts=h1")
        wait_until(lambda: any(event["step"] for event in run.events("status")))
        launcher.send_signal(signal.SIGINT)
        wait_until(lambda: run.events("regrouping"))
        launcher.send_signal(signal.SIGINT)
        assert command.finish(launcher, 20).code == 130
        wait_until(lambda: not lab.processes(), 10)
        cache = lab.servers["h1"].home / ".cache/dlctl"
        (cache / "agents/crashed-1/checkpoints").mkdir(parents=True)
        cleaned = run.dlctl("clean", "--hosts=h1", "--json").json["hosts"]["h1"]
        assert (cleaned["removed"], sorted(path.name for path in cache.glob("*/*"))) == (
            1,
            [".locks"],
        )
        assert run.events("end")


def test_a_run_folder_of_format_1_can_be_read_and_resumed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/records/format-1", tmp_path / "runs/old")
    status = command.dlctl("status", "old", "--json", cwd=tmp_path).json
    assert (status["status"], status["steps"], status["examples"]) == ("succeeded", 10, 74)
    assert command.dlctl("report", "old", cwd=tmp_path).code == 0
    longer = ["--resume=old", "--set=training.epochs=3", "--run-dir=copy"]
    assert command.dlctl("train", *longer, cwd=tmp_path).code == 0
    plain = train_plainly(nets.mlp, sets.points(), 8, epochs=3, optimizer=torch.optim.AdamW)
    assert_same_weights(load_file(tmp_path / "copy/model.safetensors"), plain)
    assert command.events_of(tmp_path / "copy", "plan")[-1]["start"]["step"] == 10

    run_file = folder / "run.yaml"
    run_file.write_text(run_file.read_text().replace("format: 1", "format: 2"))
    refused = command.dlctl("status", "old", cwd=tmp_path)
    assert (refused.code, "upgrade dlctl" in refused.stderr) == (2, True)
