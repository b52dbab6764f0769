"""Tests of what the agent reads from a real login shell."""

import os

import pytest

from dlctl.agent.probe import login

pytestmark = pytest.mark.processes


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    (tmp_path / ".profile").write_text("echo welcome; export EARLY='a\nb'; . ~/.bashrc")
    return tmp_path


@pytest.mark.parametrize("ending", ["", "sleep 3 &", "exec /bin/sh"])
def test_settings_past_the_interactive_guard_count(home, ending):
    guard = "case $- in *i*) ;; *) return ;; esac"
    (home / ".bashrc").write_text(f"{guard}\nexport LATE=1\n{ending}")
    found = login.read()
    assert (found.variables["EARLY"], found.variables["LATE"], found.error) == ("a\nb", "1", None)
    assert not (home / ".bash_history").exists()


def test_an_interactive_shell_that_exits_falls_back_to_a_plain_login(home):
    (home / ".bashrc").write_text("case $- in *i*) exit ;; esac")
    assert login.read().variables["EARLY"] == "a\nb"


def test_a_login_that_hangs_is_reported(home, monkeypatch):
    monkeypatch.setattr(login, "_TIMEOUT_SECONDS", 0.3)
    (home / ".bashrc").write_text("exec sleep 60")
    found = login.read()
    assert "did not finish within 0.3 s" in found.error
    assert found.variables["PATH"] == os.environ["PATH"]
