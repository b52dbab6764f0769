"""Tests runs that their hosts supervise while the launcher is cut off or asleep."""

import contextlib
import json
import os
import signal
import socket
import time

import psutil
import pytest

from dlctl.protocol.frames import encode_frame
from tests.support import command, wait_until
from tests.support.live_run import COUNTING, LiveRun, RunOnHosts
from tests.support.namespaces import NetworkLab
from tests.support.processes import read

pytestmark = pytest.mark.slow

ELASTIC = {"recovery": {"min_workers": 1, "host_timeout": "3s", "max_restarts": 9}}
HOSTS = ["h1", "h2", "h3"]


@pytest.fixture
def three(tmp_path):
    with NetworkLab(tmp_path / "lab", HOSTS) as lab:
        yield lab


def steps_logged(run, task, generation):
    lines = run.dlctl("logs", "out", "--task", task).stdout.splitlines()
    return [int(line.split()[1]) for line in lines if line.endswith(f"generation {generation}")]


def is_consecutive(steps):
    return bool(steps) and steps == list(range(steps[0], steps[-1] + 1))


def of_hosts(lab):
    pids = {pid for host in lab.servers for pid in lab.network.processes_of(host)}
    return [each for each in lab.processes() if each.pid in pids and "python" in read(each, "name")]


def test_without_its_launcher_a_run_survives_a_worker_and_then_the_first_host(three, project):
    best = {"best": {"metric": "loss", "mode": "min"}, "every": 20}
    run = LiveRun(three, project, COUNTING | ELASTIC | {"checkpoint": best})
    assert run.dlctl(*run.train, "--hosts=h1,h2,h3", "--detach").code == 0
    run.wait_for_steps()
    three.cut("head")
    hosts = RunOnHosts(run)
    assert hosts.wait_for_supervisor() == "h1"
    supervisor = psutil.Process(hosts.events("supervisor")[-1]["pid"])
    assert not any("libtorch" in each.path for each in supervisor.memory_maps())

    os.kill(hosts.pid_of("worker:2"), signal.SIGKILL)
    assert hosts.wait_for_steps(1) == HOSTS
    seen_of_h1 = hosts.events("progress")[-1]["step"]
    three.crash("h1")
    assert hosts.wait_for_steps(2) == ["h2", "h3"]
    assert run.generation == 0, "the launcher knows nothing of this"

    three.boot("h1")
    wait_until(lambda: any("launcher's SSH" in each["text"] for each in hosts.events("warning")))
    three.mend("head")
    assert run.wait_for_steps(3) == HOSTS
    run.end_mark.touch()
    outcome = run.dlctl("attach", "out", "--json")
    assert (outcome.code, outcome.json["restarts"]) == (0, 2), outcome
    killed, lost = run.faults()[:2]
    assert "worker:2 on h3 was killed" in killed and lost.startswith("h1 is lost")
    assert [each["generation"] for each in run.events("generation")] == [0, 1, 2, 3]
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_each_event_recorded_once()
    assert is_consecutive(steps_logged(run, "worker:0", 0))
    assert is_consecutive(steps := steps_logged(run, "worker:0", 1)) and steps[-1] >= seen_of_h1
    losses = [each["values"]["loss"] for each in run.events("metrics") if "loss" in each["values"]]
    assert outcome.json["best"]["value"] == min(losses)
    run.assert_nothing_left()


def test_results_wait_on_the_hosts_after_their_agents_have_ended(three, project):
    run = LiveRun(three, project, COUNTING, "runs/out")
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()
    three.cut("head")
    hosts = RunOnHosts(run)
    hosts.wait_for_supervisor()
    launcher.kill()
    command.finish(launcher)
    three.mend("head")
    os.kill(hosts.pid_of("worker:0"), signal.SIGKILL)
    hosts.wait_for_steps(1)
    status = run.dlctl("status", "out", "--json").json
    assert (status["status"], status["restarts"]) == ("running", 1)
    assert is_consecutive(steps_logged(run, "worker:0", 0))
    assert is_consecutive(steps_logged(run, "worker:0", 1))

    run.end_mark.touch()
    wait_until(lambda: not of_hosts(three), 30, "the agents to end, and free their GPUs")
    assert "`dlctl attach` fetches" in run.dlctl("status", "out").stdout
    assert run.dlctl("clean", "--hosts=h1,h2").code == 0
    outcome = run.dlctl("attach", "out", "--json")
    assert (outcome.code, outcome.json["restarts"], run.generation) == (0, 1, 1), outcome
    assert len(run.faults()) == 1
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_each_event_recorded_once()
    run.assert_nothing_left()


def test_only_the_larger_side_of_a_partition_goes_on(three, project):
    run = LiveRun(three, project, COUNTING | ELASTIC)
    launcher = run.start(*run.train, "--hosts=h1,h2,h3")
    run.wait_for_steps()
    links = [(first, second) for first in ("head", "h1") for second in ("h2", "h3")]
    for link in links:
        three.part(*link)
    hosts = RunOnHosts(run)
    assert hosts.wait_for_steps(1) == ["h2", "h3"]
    assert "majority" in wait_until(lambda: run.events("waiting"))[0]["reason"]
    time.sleep(2)
    assert run.generation == 0

    for link in links:
        three.part(*link, "delete")
    assert run.wait_for_steps(2) == HOSTS
    launcher.send_signal(signal.SIGINT)
    assert command.finish(launcher).code == 130
    run.end_mark.touch()
    outcome = run.dlctl("train", "--resume=out", "--no-memory-check", "--json")
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_each_event_recorded_once()
    run.assert_nothing_left()


def test_one_of_two_hosts_waits_for_the_other(three, project):
    run = LiveRun(three, project, COUNTING | ELASTIC)
    assert run.dlctl(*run.train, "--hosts=h1,h2", "--detach").code == 0
    run.wait_for_steps()
    three.cut("head")
    hosts = RunOnHosts(run)
    hosts.wait_for_supervisor()
    three.cut("h2")
    time.sleep(12)
    assert hosts.generation == 0
    three.mend("h2")
    hosts.wait_for_steps(1)
    three.mend("head")
    stopped = run.dlctl("stop", "out", "--json")
    assert (stopped.code, stopped.json["status"]) == (0, "stopped"), stopped
    assert stopped.json["steps"] == run.events("progress")[-1]["step"]
    run.assert_nothing_left()


def test_a_launcher_that_slept_learns_that_the_run_has_failed(lab, project):
    run = LiveRun(lab, project, COUNTING | {"recovery": {"max_restarts": 0}})
    launcher = run.start(*run.train, "--hosts=h1")
    run.wait_for_steps()
    launcher.send_signal(signal.SIGSTOP)
    hosts = RunOnHosts(run)
    hosts.wait_for_supervisor()
    os.kill(hosts.pid_of("worker:0"), signal.SIGKILL)
    wait_until(
        lambda: not any(each.joinpath("agent.sock").exists() for each in lab.agent_folders())
    )
    launcher.send_signal(signal.SIGCONT)
    outcome = command.finish(launcher)
    assert (outcome.code, run.generation) == (1, 0), outcome
    assert "worker:0 on h1 was killed by SIGKILL" in outcome.json["error"]["message"]
    assert "h1 took over supervision" in outcome.stderr and len(run.faults()) == 1
    run.assert_nothing_left()


@pytest.mark.parametrize(
    "recovery", [{"launcher_timeout": "5s"}, {"launcher_timeout": "5s", "failover": False}]
)
def test_launcher_timeout_stops_the_hosts_until_the_launcher_is_back(lab, project, recovery):
    run = LiveRun(lab, project, COUNTING | {"recovery": recovery})
    launcher = run.start(*run.train, "--hosts=h1,h2")
    run.wait_for_steps()
    launcher.send_signal(signal.SIGSTOP)
    wait_until(
        lambda: not any(each.joinpath("agent.sock").exists() for each in lab.agent_folders())
    )
    launcher.send_signal(signal.SIGCONT)
    run.wait_for_steps(1)
    run.end_mark.touch()
    outcome = command.finish(launcher)
    assert outcome.code == 0, outcome
    assert any("on" in each for each in run.events("supervisor")) == ("failover" not in recovery)
    run.assert_each_example_counted_once_an_epoch(outcome.json)
    run.assert_nothing_left()


# Rank 0 alone saves: it keeps one numbered file, and overwrites another in place.
SCRIPT = """
import os, pathlib, sys, time
from torch.utils.tensorboard import SummaryWriter
saved, rank = pathlib.Path("saved"), os.environ["RANK"]
saved.mkdir(exist_ok=True)
starts = int((saved / "starts").read_text()) if (saved / "starts").exists() else 0
if rank == "0":
    (saved / "starts").write_text(str(starts + 1))
    (saved / f"start-{starts + 1}").write_text("whole")
    (saved / f"start-{starts}").unlink(missing_ok=True)
    with SummaryWriter("saved/board") as board:
        board.add_scalar("start", starts + 1, starts)
print("rank", rank, "found", starts)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
"""


def test_a_script_keeps_its_outputs_through_restarts_on_the_hosts(lab, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.py").write_text(SCRIPT)
    run = LiveRun(lab, project, {})
    flags = ["--run-dir=out", "--outputs=saved", "--hosts=h1,h2", "--json", "--max-restarts=9"]
    launcher = run.start("train", "a.py", *flags, "--", run.end_mark)

    def printed(view):
        if view is run:
            return "".join(log.read_text() for log in run.folder.glob("logs/worker-*"))
        return "".join(each["text"] for each in view.events("output"))

    def restart(view, generation):
        wait_until(lambda: view.events("generation") and view.generation == generation, 60)
        wait_until(lambda: printed(view).count(f"found {generation}") == 2, 60, printed(view))
        os.kill(view.pid_of("worker:1"), signal.SIGKILL)
        wait_until(lambda: view.generation > generation, 60)

    restart(run, 0)
    wait_until(lambda: run.events("metrics"), 30)
    launcher.send_signal(signal.SIGSTOP)
    hosts = RunOnHosts(run)
    hosts.wait_for_supervisor()
    wait_until(lambda: "rank 0 found 1" in printed(run) + printed(hosts), 60)
    os.kill(hosts.pid_of("worker:1"), signal.SIGKILL)
    restart(hosts, 2)
    wait_until(lambda: "rank 0 found 3" in printed(hosts), 60)
    launcher.send_signal(signal.SIGCONT)
    restart(run, 3)
    run.end_mark.touch()
    outcome = command.finish(launcher)
    assert (outcome.code, outcome.json["restarts"]) == (0, 4), outcome
    saved = run.folder / "outputs/saved"
    assert sorted(each.name for each in saved.iterdir()) == ["board", "start-5", "starts"]
    assert (saved / "starts").read_text() == "5"
    assert [each["values"]["start"] for each in run.events("metrics")] == [1, 2, 3, 4, 5]


def test_no_port_of_a_run_answers_a_stranger(lab, project):
    cluster = {"jobs": {"worker": ["h1"], "ps": ["h2"]}}
    run = LiveRun(
        lab, project, COUNTING | {"cluster": cluster, "strategy.kind": "parameter-server"}
    )
    launcher = run.start(*run.train, "--verbose")
    run.wait_for_steps()
    key = (run.folder / ".failover/key").read_text()
    assert (run.folder / ".failover/key").stat().st_mode & 0o077 == 0
    head = json.loads((RunOnHosts(run).agent_folders()[0] / "journal/head.json").read_text())
    tasks = [task["address"].split(":") for task in run.events("generation")[0]["tasks"]]
    for address, port in [*head["peers"].values(), *tasks]:
        with socket.create_connection((address, int(port)), 5) as stranger:
            stranger.sendall(encode_frame({"dismiss": True, "padding": " " * 64}))
            with contextlib.suppress(ConnectionResetError):
                assert stranger.recv(1) == b""
    for process in lab.processes():
        assert key not in read(process, "cmdline") + read(process, "environ")
    kept = [each for folder in lab.agent_folders() for each in folder.rglob("*.json*")]
    assert not any(
        key.encode() in each.read_bytes() for each in kept if "checkpoints" not in each.parts
    )
    run.end_mark.touch()
    outcome = command.finish(launcher)
    assert (outcome.code, outcome.json["restarts"]) == (0, 0), outcome
    files = [each for each in run.folder.rglob("*") if each.is_file()]
    assert key not in outcome.stderr and not any(key.encode() in f.read_bytes() for f in files)
