"""The debug log and -v, on real runs over SSH."""

import pytest

from tests.support import wait_until
from tests.support.command import events_of

pytestmark = pytest.mark.slow

SECRET, PASSWORD = "hunter2hunter2", "sesame-sesame"


def test_both_show_what_the_launcher_and_the_agent_did_with_secrets_masked(lab, tmp_path):
    (tmp_path / "a.py").touch()
    requirements = f"['--no-index', '-i file://me:{PASSWORD}@localhost/simple', absent-{SECRET}]"
    train = ["train", "a.py", "--hosts=h1", "--env=SECRET", "-v"]
    options = {"cwd": tmp_path, "env": {"SECRET": SECRET}}

    failed = lab.dlctl(*train, f"--set=environment.requirements={requirements}", **options)
    verbose = "\n".join(line for line in failed.stderr.splitlines() if " dlctl." in line)
    assert failed.code == 4, failed
    assert "file://***@localhost/***" in verbose and "absent-***" in verbose
    assert SECRET not in verbose and PASSWORD not in verbose

    outcome = lab.dlctl(*train, "--run-dir=out", **options)
    assert outcome.code == 0, outcome
    for text in (outcome.stderr, (tmp_path / "out/logs/debug.log").read_text()):
        assert "h1: connected in" in text and "step ship_code took" in text
        assert "dlctl.agent: h1: " in text
        assert SECRET not in text
    assert "dlctl.hosts" not in outcome.stdout


def test_a_detached_supervisor_appends_to_the_log_without_v(lab, tmp_path):
    (tmp_path / "a.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.1)"
    )
    try:
        outcome = lab.dlctl(
            "train", "a.py", "--hosts=h1", "--run-dir=out", "--detach", cwd=tmp_path
        )
    finally:
        (tmp_path / "go").touch()
    assert (outcome.code, "dlctl.hosts" in outcome.stderr) == (0, False), outcome
    wait_until(lambda: events_of(tmp_path / "out", "end"))
    wait_until(lambda: not lab.processes())
    log = (tmp_path / "out/logs/debug.log").read_text()
    launcher, supervisor = events_of(tmp_path / "out", "supervisor")
    for process in (launcher, supervisor):
        assert f"[{process['pid']}] dlctl.hosts.host: h1: connected in" in log
