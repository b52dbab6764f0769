"""Tests that today's dlctl can stop and resume a run that the released version detached."""

import subprocess

import psutil
import pytest
import torch

from tests.support import ROOT, wait_until
from tests.support.live_run import COUNTING, LiveRun

pytestmark = pytest.mark.slow

RELEASE = "a2a36eff250f5bd3b50d654c143b547fe9f1712e"  # version 0.1.0

# The first start runs until it is stopped, and the second exits at once.
SCRIPT = """
import os, pathlib, signal, sys, time
state = pathlib.Path(f"saved/rank-{os.environ['RANK']}")
if state.exists():
    state.write_text(state.read_text() + " and resumed")
    sys.exit(0)
def save(*_):
    state.parent.mkdir(exist_ok=True)
    state.write_text("stopped")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)
"""

either_supervisor = pytest.mark.parametrize("supervisor", ["alive", "killed"])


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Export the released package, and return the folder that holds it."""
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"git lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE, "dlctl"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def detach_with_release(run, release, *arguments):
    started = run.lab.dlctl(
        *arguments, "--hosts=h1,h2", "--detach", cwd=run.project, env={"PYTHONPATH": str(release)}
    )
    assert started.code == 0, started
    wait_until(lambda: len(run.events("supervisor")) == 2)
    command_line = psutil.Process(run.events("supervisor")[-1]["pid"]).cmdline()
    assert command_line[-1] == str(release), "the supervisor must run the released code"


def stop_with_todays_code(run, supervisor):
    if supervisor == "killed":
        run.kill_supervisor()
    status = run.dlctl("status", "out", "--json")
    assert (status.code, status.json["status"]) == (0, "running"), status
    stopped = run.dlctl("stop", "out", "--json")
    assert (stopped.code, stopped.json["status"]) == (0, "stopped"), stopped
    assert stopped.json["warnings"] == []
    assert len(run.events("supervisor")) == (3 if supervisor == "killed" else 2)
    wait_until(lambda: not run.lab.processes(), 20, "the old agents to exit")
    assert run.lab.agent_folders() == []
    return stopped.json


@pytest.mark.skipif(torch.__version__ < "2.13", reason="version 0.1.0 needs torch 2.13")
@either_supervisor
def test_a_run_of_the_released_version_is_stopped_and_resumed(lab, project, release, supervisor):
    run = LiveRun(lab, project, COUNTING)
    detach_with_release(run, release, *run.train)
    run.wait_for_steps()
    steps = stop_with_todays_code(run, supervisor)["steps"]
    assert steps == run.events("progress")[-1]["step"] > 0

    flags = ["--no-memory-check", "--json", f"--set=training.steps={steps + 3}"]
    resumed = run.dlctl("train", "--resume=out", *flags)
    assert (resumed.code, resumed.json["steps"]) == (0, steps + 3), resumed
    assert run.events("plan")[-1]["start"]["step"] == steps
    run.assert_each_example_counted_once_an_epoch(resumed.json)
    run.assert_nothing_left()


@either_supervisor
def test_a_script_of_the_released_version_is_stopped_and_resumed(
    lab, tmp_path, release, supervisor
):
    (project := tmp_path / "project").mkdir()
    (project / "a.py").write_text(SCRIPT)
    run = LiveRun(lab, project, {})
    detach_with_release(run, release, "train", "a.py", "--run-dir=out", "--outputs=saved")
    logs = [run.folder / f"logs/worker-{rank}.log" for rank in (0, 1)]
    wait_until(lambda: all("ready" in log.read_text() for log in logs))

    def saved():
        return [(run.folder / f"outputs/saved/rank-{rank}").read_text() for rank in (0, 1)]

    stop_with_todays_code(run, supervisor)
    assert saved() == ["stopped"] * 2
    resumed = run.dlctl("train", "--resume=out")
    assert resumed.code == 0, resumed
    assert saved() == ["stopped and resumed"] * 2
    wait_until(lambda: not lab.processes(), 20, "the agents to exit")
    assert lab.agent_folders() == []
