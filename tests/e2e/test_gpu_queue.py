"""Tests `--gpus`, `--wait` and `dlctl ps` over SSH, on hosts with stand-in GPUs."""

import json
import os
import pwd
import random
import signal
import time
from pathlib import Path

import pytest

from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.gpu_hosts import A100, torch_files, write_files, write_nvidia_smi
from tests.support.shared_hosts import SharedHosts

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(tmp_path):
    with SharedHosts(tmp_path / "lab") as hosts:
        yield hosts


def wait_for_tasks(hosts, count):
    wait_until(lambda: len(hosts.starts()) >= count, 90, f"{count} tasks")


def wait_until_queued(hosts, name):
    return wait_until(lambda: events_of(hosts.project / "runs" / name, "queued"))[-1]["text"]


def ps(hosts, user=None):
    return {
        each["host"]: each for each in hosts.run("ps", hosts.spec(user), "--json").json["hosts"]
    }


def test_free_gpus_are_taken_on_as_few_hosts_as_possible(hosts):
    hosts.set_cards(
        "h1", [A100._replace(used_mib=600, process=(os.getpid(), "/opt/notebook")), A100]
    )
    two = hosts.train("two", "--gpus=2", is_held=True)
    wait_for_tasks(hosts, 2)
    one = hosts.train("one", "--gpus=1", is_held=True)
    wait_for_tasks(hosts, 3)
    assert sorted(each[:3] for each in hosts.starts()) == [
        ("one", "h1", "1"),
        ("two", "h2", "0"),
        ("two", "h2", "1"),
    ]
    busy, too_many, late = (
        command.finish(hosts.train("refused", *flags))
        for flags in (["--gpus=1"], ["--gpus=5", "--wait=forever"], ["--gpus=1", "--wait=1s"])
    )
    assert (busy.code, "add --wait forever" in busy.stderr) == (4, True), busy
    assert (too_many.code, "has 4 usable GPUs" in too_many.stderr) == (2, True), too_many
    assert (late.code, "for 1 GPU; 0 free" in late.stderr) == (4, True), late

    spec = json.loads(hosts.spec().read_text())
    hosts.add_alias("down", "127.0.0.1", 1)
    hosts.spec().write_text(json.dumps(spec | {"jobs": {"worker": ["h1", "h2", "down"]}}))
    found, me = ps(hosts), pwd.getpwuid(os.getuid()).pw_name
    assert [gpu["run"] and gpu["run"]["name"] for gpu in found["h1"]["gpus"]] == [None, "one"]
    assert found["h1"]["gpus"][0]["utilization"] == 97 and "refused" in found["down"]["error"]
    table = hosts.run("ps", hosts.spec())
    assert (table.code, "0 of 4 GPUs free" in table.stdout) == (0, True), table
    suggested = f"dlctl train RUN_FILE --cluster {hosts.spec()} --gpus 1 --wait forever"
    assert table.stdout.splitlines()[-1].strip() == suggested
    assert f"two ({me})" in table.stdout and f"notebook ({me}," in table.stdout

    waiter = hosts.train("waiter", "--gpus=1", "--wait=forever")
    wait_until_queued(hosts, "waiter")
    hosts.set_cards("h1", [A100, A100])
    outcome = command.finish(waiter)
    assert (outcome.code, hosts.starts()[-1][:3]) == (0, ("waiter", "h1", "0")), outcome
    assert any(text.startswith("left out: down") for text in outcome.json["warnings"])
    for name, launcher in ("one", one), ("two", two):
        hosts.release(name)
        assert command.finish(launcher).code == 0


def test_the_queue_keeps_its_order_and_small_runs_do_not_pass_a_large_one(hosts):
    first = hosts.train("first", "--gpus=1", is_held=True)
    wait_for_tasks(hosts, 1)
    large = command.finish(hosts.train("large", "--gpus=4", "--wait=forever", "--detach"))
    assert (large.code, large.json["status"]) == (0, "waiting"), large
    assert "waiting for 4 GPUs; 3 free" in hosts.run("status", "large").stdout
    (hosts.project / "a.py").write_text(f"{(hosts.project / 'a.py').read_text()}\nprint('edited')")
    named = hosts.train("named", "--wait=forever")
    assert "1 GPU on h1, 1 GPU on h2; 3 free, 1 run ahead" in wait_until_queued(hosts, "named")
    cancelled, killed = (hosts.train(name, "--gpus=1", "--wait=1h") for name in ("stopped", "dead"))
    for name in ("stopped", "dead"):
        wait_until_queued(hosts, name)
    assert [run["name"] for run in ps(hosts)["h2"]["waiting"]][:2] == ["large", "named"]
    jumper = command.finish(hosts.train("jumper"))
    assert (jumper.code, "first in line" in jumper.stderr) == (4, True), jumper
    assert hosts.run("stop", "stopped", "--json").json["status"] == "stopped"
    assert command.finish(cancelled).code == 143
    killed.kill()
    command.finish(killed)

    attached = hosts.start("attach", "large", cwd=hosts.project)
    hosts.release("first")
    outcomes = [command.finish(each) for each in (first, attached, named)]
    assert [each.code for each in outcomes] == [0, 0, 0], outcomes
    assert [each[0] for each in hosts.starts()] == ["first", *["large"] * 4, *["named"] * 2]
    assert "edited" not in hosts.run("logs", "large").stdout
    assert all(gpu["free"] for host in ps(hosts).values() for gpu in host["gpus"])


def test_a_waiter_that_sleeps_lets_others_pass_and_then_has_its_place_again(hosts):
    first = hosts.train("first", "--gpus=3", is_held=True)
    wait_for_tasks(hosts, 3)
    sleeper = hosts.train("sleeper", "--gpus=2", "--wait=forever")
    wait_until_queued(hosts, "sleeper")
    sleeper.send_signal(signal.SIGSTOP)
    assert command.finish(hosts.train("small", "--gpus=1", "--wait=forever")).code == 0
    sleeper.send_signal(signal.SIGCONT)
    hosts.release("first")
    assert [command.finish(each).code for each in (first, sleeper)] == [0, 0]


def test_a_run_file_gets_only_gpus_that_it_fits_on(lab, project, tmp_path):
    write_files(tmp_path / "module", torch_files("2.13.0+cu130", "13.0"))
    write_nvidia_smi(
        tmp_path / "module",
        [A100._replace(total_mib=700, used_mib=0), A100._replace(used_mib=70000)],
    )
    variables = {"PATH": str(tmp_path / "module"), "PYTHONPATH": str(tmp_path / "module")}
    flags = [f"--set=cluster.defaults.variables={json.dumps(variables)}", "--hosts=h1"]
    flags += ["--set=training.device=auto", "--set=training.batch_size=8"]
    one, two = (lab.dlctl("train", "run.yaml", f"--gpus={n}", *flags, cwd=project) for n in (1, 2))
    assert (one.code, "needs 1 GPU of at least" in one.stderr) == (4, True), one
    assert (two.code, "cuda:0 has 700.0 MiB" in two.stderr) == (3, True), two


def test_twenty_launchers_of_two_users_share_no_gpu_and_all_survivors_finish(tmp_path):
    rng, users = random.Random(0), ("daemon", "nobody")
    with SharedHosts(tmp_path / "lab", users) as hosts:
        sizes = {f"run{number}": rng.choice([1, 1, 1, 2, 3, 4]) for number in range(20)}
        launchers = {}
        for number, (name, gpus) in enumerate(sizes.items()):
            flags = [f"--gpus={gpus}", "--wait=forever"]
            launchers[name] = hosts.train(name, *flags, user=users[number % 2])
            time.sleep(0.3)
        for _ in range(3):  # one that waits, and one that has GPUs, whose lock files are removed
            wait_for_tasks(hosts, len(hosts.starts()) + 1)
            started = [each[0] for each in hosts.starts()]
            for name in (started[-1], rng.choice(sorted(launchers.keys() - started))):
                if launcher := launchers.pop(name, None):
                    launcher.kill()
                    launcher.communicate()
            for uuid in (uuid for machine in hosts.machines.values() for uuid in machine.uuids):
                Path(f"/tmp/dlctl-{uuid}.lock").unlink(missing_ok=True)
        for name, launcher in launchers.items():
            outcome = command.finish(launcher)
            assert outcome.code == 0, outcome
            assert sum(each[0] == name for each in hosts.starts()) == sizes[name]
        assert len(launchers) >= 14
        assert "SHARED" not in {each[2] for each in hosts.starts()}
        assert {each[3] for each in hosts.starts()} == {str(pwd.getpwnam(u).pw_uid) for u in users}
        wait_until(lambda: not hosts.processes(), 60, "the hosts' processes to end")
