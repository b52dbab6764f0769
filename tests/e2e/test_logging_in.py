"""Tests the prompts of an SSH login on a terminal, and clusters behind a jump host."""

import time

import psutil
import pytest

import dlctl
from dlctl.agent.daemon import RECONNECT_SECONDS
from dlctl.errors import HostError
from tests.support import wait_until
from tests.support.command import events_of, finish
from tests.support.lab import Lab
from tests.support.sshd import JUMP, make_key

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/rank.py").write_text(
        "import os, sys, time\n"
        "while sys.argv[1:] and not os.path.exists(sys.argv[1]): time.sleep(0.05)\n"
        "print('rank', os.environ['RANK'], 'at', os.environ['HOME'])"
    )
    return tmp_path / "project"


def test_thirty_hosts_behind_one_jump_host(tmp_path, folder):
    names = [f"node{number}" for number in range(30)]
    with Lab(tmp_path / "lab", hosts=[]) as lab:
        jump = lab.add_host("bastion", settings=JUMP)
        homes = [lab.add_host(name).home for name in names]
        lab.configure("Host node*\n  ProxyJump bastion")
        outcome = lab.dlctl("train", "rank.py", "--hosts", ",".join(names), cwd=folder)
        assert outcome.code == 0, outcome
        assert all(f"rank {n} at {home}\n" in outcome.stdout for n, home in enumerate(homes))
        assert (jump.logins, jump.tunnels) == (1, 30)
        assert lab.agent_folders() == []


def test_a_new_host_key_is_asked_about_on_a_terminal_and_else_refused(tmp_path, folder):
    with Lab(tmp_path / "lab", hosts=[]) as lab:
        server = lab.add_host("new", known=False)
        check = ["cluster", "check", "--hosts=new"]
        refused = lab.dlctl(*check, cwd=folder)
        assert (refused.code, "--accept-new-host-keys" in refused.stderr) == (4, True)
        for answer, code, logins in ("", 4, 0), ("y", 0, 1):
            terminal = lab.in_terminal(*check, cwd=folder)
            terminal.answer("Trust it from now on? [y/N]", answer)
            assert (terminal.finish(), server.logins) == (code, logins), terminal.screen
            assert "SHA256:" in terminal.screen
        assert lab.dlctl(*check, cwd=folder).code == 0
        lab.known_hosts.write_text("")
        assert lab.dlctl(*check, "--accept-new-host-keys", cwd=folder).code == 0


def test_a_program_trusts_a_new_host_key_only_if_it_says_so(tmp_path, folder, monkeypatch):
    with Lab(tmp_path / "lab", hosts=[]) as lab:
        lab.add_host("new", known=False)
        monkeypatch.setenv("HOME", str(lab.home))
        monkeypatch.chdir(folder)
        assert "host key is unknown" in dlctl.ps(hosts="new")[0].error
        with pytest.raises(HostError, match="host key is unknown"):
            dlctl.train("rank.py", hosts="new")
        assert dlctl.ps(hosts="new", accept_new_host_keys=True)[0].error is None
        lab.known_hosts.write_text("")
        assert dlctl.train("rank.py", hosts="new", accept_new_host_keys=True).status == "succeeded"


def test_a_passphrase_is_asked_once_and_serves_a_detached_run_too(tmp_path, folder):
    with Lab(tmp_path / "lab") as lab:
        key = make_key(lab.home / ".ssh/id_ed25519", passphrase="open sesame")
        for server in lab.servers.values():
            server.authorized_keys.write_text(key)
        train = ["train", "rank.py", "--hosts=h1,h2", "--run-dir=out", "--detach"]
        terminal = lab.in_terminal(*train, "--", str(tmp_path / "go"), cwd=folder)
        terminal.answer("Passphrase for", "wrong")
        terminal.answer("Passphrase for", "open sesame")
        assert terminal.finish() == 0, terminal.screen
        assert (terminal.written.count("Passphrase"), "sesame" in terminal.written) == (2, False)
        (tmp_path / "go").touch()
        [end] = wait_until(lambda: events_of(folder / "out", "end"))
        assert end["status"] == "succeeded"


def test_a_run_outlasts_its_jump_hosts_restart(tmp_path, folder):
    with Lab(tmp_path / "lab", hosts=["h1"]) as lab:
        jump = lab.add_host("bastion", settings=JUMP)
        lab.configure("Host h1\n  ProxyJump bastion")
        train = ["train", "rank.py", "--hosts=h1", "--run-dir=out", "--", tmp_path / "go"]
        launcher = lab.start(*train, cwd=folder)
        wait_until(lambda: events_of(folder / "out", "script"))
        sessions = psutil.Process(jump.process.pid).children(recursive=True)
        jump.stop()
        for session in sessions:
            session.kill()
        time.sleep(RECONNECT_SECONDS + 1.5)
        jump.start()
        (tmp_path / "go").touch()
        assert finish(launcher).code == 0
