"""Tests a launcher that sleeps, is cut off or dies just as its run is ending."""

import os
import signal
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from tests.support import command, wait_until
from tests.support.lab import Lab
from tests.support.live_run import COUNTING, LiveRun, RunOnHosts
from tests.support.namespaces import NetworkLab

pytestmark = pytest.mark.slow

# The task that is named first writes a file that takes a while to fetch. A ps task never exits.
SCRIPT = """
import os, sys, time
os.makedirs("saved", exist_ok=True)
if os.environ["DLCTL_TASK"] == sys.argv[1]:
    open("saved/large", "wb").write(os.urandom(80 << 20))
while "ps" in os.environ["DLCTL_TASK"]:
    time.sleep(1)
"""


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


def wait_for_agents_to_end(lab):
    wait_until(lambda: not any((each / "agent.sock").exists() for each in lab.agent_folders()))


def start_script(lab, tmp_path, writer, *flags):
    (project := tmp_path / "project").mkdir()
    (project / "a.py").write_text(SCRIPT)
    run = LiveRun(lab, project, {})
    return run, run.start("train", "a.py", "--run-dir=out", "--outputs=saved", *flags, "--", writer)


def wait_for_the_fetch(run):
    wait_until(lambda: list(run.folder.glob(".outputs.downloads/.*")))


def test_a_stop_is_not_undone_by_the_hosts(lab, project):
    run = LiveRun(lab, project, COUNTING)
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()
    hosts = RunOnHosts(run)
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: hosts.events("regrouping"))
    launcher.send_signal(signal.SIGSTOP)
    wait_for_agents_to_end(lab)
    launcher.send_signal(signal.SIGCONT)
    assert (command.finish(launcher).code, run.generation) == (130, 0)
    assert run.events("fetched")
    run.assert_nothing_left()


@pytest.mark.parametrize(
    ("writer", "jobs"), [("worker:1", "{worker: [h1, h2]}"), ("worker:0", "{worker: h1, ps: h2}")]
)
def test_a_sleep_during_the_last_fetch_loses_nothing(lab, tmp_path, writer, jobs):
    flags = [f"--set=cluster.jobs={jobs}", "--set=script.all_jobs=true"]
    run, launcher = start_script(lab, tmp_path, writer, *flags)
    wait_for_the_fetch(run)
    launcher.send_signal(signal.SIGSTOP)
    wait_for_agents_to_end(lab)
    launcher.send_signal(signal.SIGCONT)
    outcome = command.finish(launcher)
    assert (outcome.code, run.generation, run.events("warning")) == (0, 0, []), outcome
    assert (run.folder / "outputs/saved/large").stat().st_size == 80 << 20


def test_a_launcher_that_gives_up_on_the_fetch_does_not_fail_the_run(tmp_path):
    with NetworkLab(tmp_path / "lab", ["h1"]) as lab:
        flags = ["--hosts=h1", "--set=recovery.host_timeout=2s"]
        run, launcher = start_script(lab, tmp_path, "worker:0", *flags)
        wait_for_the_fetch(run)
        lab.cut("head")
        gave_up = command.finish(launcher)
        assert (gave_up.code, "dlctl attach out" in gave_up.stderr) == (4, True), gave_up
        lab.mend("head")
        attached = run.dlctl("attach", "out")
        assert attached.code == 0, attached
        assert (run.folder / "outputs/saved/large").stat().st_size == 80 << 20


def test_a_resume_first_records_what_the_hosts_did(lab, project):
    run = LiveRun(lab, project, COUNTING)
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()
    launcher.send_signal(signal.SIGSTOP)
    hosts = RunOnHosts(run)
    hosts.wait_for_supervisor()
    launcher.kill()
    command.finish(launcher)
    os.kill(hosts.pid_of("worker:0"), signal.SIGKILL)
    hosts.wait_for_steps(1)
    run.end_mark.touch()
    wait_for_agents_to_end(lab)
    before = run.dlctl("logs", "out", "--task=worker:0").stdout
    resumed = run.dlctl("train", "--resume=out", "--no-memory-check", "--json")
    assert (resumed.code, len(run.faults()), run.generation) == (0, 1, 2), resumed
    assert "generation 1" in before
    assert (run.folder / "logs/worker-0.log").read_text().startswith(before)
    run.assert_each_example_counted_once_an_epoch(resumed.json)


def test_a_host_that_was_cut_off_at_the_end_frees_itself(tmp_path, project):
    with NetworkLab(tmp_path / "lab", ["h1", "h2", "h3"]) as lab:
        run = LiveRun(
            lab, project, COUNTING | {"recovery": {"min_workers": 1, "host_timeout": "2s"}}
        )
        assert run.dlctl(*run.train, "--hosts=h1,h2,h3", "--detach").code == 0
        run.wait_for_steps()
        lab.cut("head")
        hosts = RunOnHosts(run)
        hosts.wait_for_supervisor()
        lab.cut("h3")
        hosts.wait_for_steps(1)
        run.end_mark.touch()
        wait_until(lambda: hosts.events("finished"))
        time.sleep(2)
        lab.mend("h3")
        wait_for_agents_to_end(lab)


def test_detach_warns_of_a_host_that_cannot_supervise(lab, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in each.name.lower() for word in ("pydantic", "ruamel", "dlctl")):
            (packages / each.name).symlink_to(each)
    flags = [f"--set=cluster.defaults.python={tmp_path}/env/bin/python", "--hosts=h1", "--detach"]
    run, launcher = start_script(lab, tmp_path, "none", *flags, "--set=environment.install=false")
    outcome = command.finish(launcher)
    assert (outcome.code, "h1 lacks pydantic" in outcome.stdout) == (0, True), outcome
    assert run.dlctl("attach", "out").code == 0
