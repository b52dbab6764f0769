"""Tests of `-v`: its lines must not disturb --json, a live view or a question."""

import os
import re

import pytest
import typer

from dlctl.cli.app import app
from dlctl.cli.render.verbose import LogPrinter
from tests.support.command import DLCTL, dlctl
from tests.support.terminal import Terminal

LOG_LINE = re.compile(r"\d\d:\d\d:\d\d\.\d{3} dlctl[\w.]*: ")
TRAIN = ["train", "run.yaml", "--run-dir=out", "--no-memory-check", "-v"]


@pytest.mark.parametrize(
    "name", ["train", "serve", "attach", "status", "stop", "clean", "cluster check"]
)
def test_each_command_that_reaches_hosts_takes_it(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    assert ["--verbose", "-v"] in [parameter.opts for parameter in command.params]


def test_lines_are_held_back_during_a_question(capsys):
    printer = LogPrinter()
    with printer.paused():
        with printer.paused():
            printer.print("first \x1b[2J")
        printer.print("second")
        assert capsys.readouterr() == ("", "")
    assert capsys.readouterr() == ("", "first \\x1b[2J\nsecond\n")


def test_stdout_keeps_only_the_json(project):
    outcome = dlctl(*TRAIN, "--json", cwd=project)
    assert outcome.json["status"] == "succeeded"
    assert LOG_LINE.search(outcome.stderr)
    assert (project / "out/logs/debug.log").read_text()


def test_lines_go_above_the_live_view(project):
    terminal = Terminal([*DLCTL, *TRAIN], project, os.environ)
    *during, last = terminal.screens()
    assert terminal.finish() == 0, last
    assert any(LOG_LINE.search(screen) and "peak memory" in screen for screen in during)
    # A line printed past the live view would start mid-row, or leave old frames on the screen.
    rows = [row for screen in during for row in screen.splitlines()]
    assert all(found.start() == 0 for row in rows if (found := LOG_LINE.search(row)))
    assert max(screen.count("peak memory") for screen in during) == 1
    assert "peak memory" not in last
