"""Tests of scripts that print faster than the launcher can show it."""

import signal

from tests.support import command, wait_until

FAILS_AT_THE_END = """
import sys
for number in range(60_000):
    print(f"{number:<50}", file=sys.stderr)
raise ValueError("the last words")
"""


def test_a_reader_that_stalls_loses_no_line_and_no_traceback(lab, tmp_path):
    (tmp_path / "a.py").write_text(FAILS_AT_THE_END)
    launcher = lab.start("train", "a.py", "--hosts=h1", "--run-dir=run", cwd=tmp_path)
    spools = "h1/home/.cache/dlctl/agents/*/spool.jsonl"
    wait_until(lambda: any(each.stat().st_size > 250_000 for each in lab.folder.glob(spools)))
    outcome = command.finish(launcher)
    assert (outcome.code, "ValueError: the last words" in outcome.stderr) == (1, True)
    expected = [f"[worker:0] {number:<50}" for number in range(60_000)]
    for shown in (outcome.stdout, lab.dlctl("logs", "run", cwd=tmp_path).stdout):
        lines = [line for line in shown.splitlines() if line.startswith("[worker:0]")]
        assert (lines[:60_000] == expected, lines[-1]) == (
            True,
            "[worker:0] ValueError: the last words",
        )


def test_ctrl_c_stops_a_script_that_never_ends_its_line(lab, tmp_path):
    (tmp_path / "a.py").write_text("while True: print('x' * 1000, end='')")
    launcher = lab.start("train", "a.py", "--hosts=h1", "--run-dir=run", cwd=tmp_path)
    assert "x" * 1000 in launcher.stdout.read(1_000_000)
    launcher.send_signal(signal.SIGINT)
    rest = launcher.stdout.read(20_000_000)
    assert len(rest) < 20_000_000
    assert (command.finish(launcher).code, "signalling the script" in rest) == (130, True)
