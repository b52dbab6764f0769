"""Tests of which Python the start script picks, run in a real shell."""

import os
import subprocess
import sys

import pytest

from dlctl.hosts.bootstrap import start_script

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux"),
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("venv/bin/python", "login/python3", "login/python3.99", "my env/$(python)"):
        (tmp_path / name).parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{name}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "venv").chmod(0o755)
    (tmp_path / ".profile").write_text('printf "noise"; PATH=$HOME/login:$PATH')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path / "venv/lib"))
    return tmp_path


def chosen(home, setting=""):
    environment = {"HOME": str(home), "SHELL": "/bin/sh", "PATH": os.defpath}
    script = start_script(setting, "MARK")
    done = subprocess.run("/bin/sh", input=script, env=environment, text=True, capture_output=True)
    return done.stdout.strip()


def test_the_setting_then_the_launchers_path_then_the_login_shell(home):
    assert chosen(home, "~/my env/$(python)") == "my env/$(python)"
    assert chosen(home, "python3.99") == "login/python3.99"
    assert chosen(home, "/no/python") == chosen(home, "a;b") == "MARK missing"
    assert chosen(home) == "venv/bin/python"
    (home / "venv/bin/python").unlink()
    assert chosen(home) == "login/python3"


@pytest.mark.parametrize("path", ["venv", "venv/bin/python", "venv/lib"])
def test_a_path_that_others_can_replace_is_not_run(home, path):
    (home / "venv/lib").mkdir(mode=0o755)
    (home / path).chmod(0o757)
    assert chosen(home) == "login/python3"


def test_a_link_is_only_as_safe_as_where_it_leads(home):
    (home / "venv/bin/python").unlink()
    (home / "venv/bin/python").symlink_to("../../my env/$(python)")
    assert chosen(home) == "my env/$(python)"
    (home / "my env").chmod(0o777)
    assert chosen(home) == "login/python3"


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
def test_a_path_of_another_user_is_not_run(home):
    os.chown(home / "venv/bin", 12345, -1)
    assert chosen(home) == "login/python3"


def test_a_python_that_only_an_interactive_login_has_and_can_start(home):
    """This is the situation after `conda activate` or `module load` in ~/.bashrc."""
    (python := home / "module/python3.98").parent.mkdir()
    python.write_text('#!/bin/sh\n[ "$LD_LIBRARY_PATH" = "/a b" ] && echo started\n')
    python.chmod(0o755)
    settings = "PATH=$HOME/module:$PATH; export LD_LIBRARY_PATH='/a b'"
    (home / ".profile").write_text(f"case $- in *i*) {settings} ;; esac")
    assert chosen(home, "python3.98") == chosen(home, "~/module/python3.98") == "started"
