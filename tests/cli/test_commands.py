"""Tests of the commands that start no task: help, usage errors and `init`."""

import io
import os
import random
import re
import subprocess
import sys

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

from dlctl.cli.app import app
from dlctl.cli.render.console import plain, print_wrapped
from dlctl.cli.render.live_view import sparkline
from dlctl.hosts.run_requirements import select_project_files
from dlctl.spec.load.references import named_paths
from dlctl.spec.load.run_file import load_run_file
from tests.support.command import DLCTL, dlctl
from tests.support.terminal import Terminal


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dlctl", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "paramiko", "pydantic"}
    assert all(command in done.stdout for command in ("init", "train", "memory-report"))


def all_commands(command, words=()):
    yield pytest.param(words, command, id=" ".join(words) or "dlctl")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from all_commands(subcommand, (*words, name))


@pytest.mark.parametrize(("words", "command"), list(all_commands(typer.main.get_command(app))))
def test_help_explains_every_parameter_and_shows_no_raw_type(words, command):
    shown = CliRunner().invoke(app, [*words, "--help"])
    assert shown.exit_code == 0
    assert re.findall(r"<[\w|\[\] ]+>", shown.output) == []
    assert not re.search(r"(?m)\w\.\.\.$", shown.output.partition("Commands:")[2])  # cut short
    for parameter in command.params:
        if parameter.param_type_name == "option":
            assert parameter.opts[0] in shown.output
            assert re.fullmatch(r"[A-Z].*\.", parameter.help)
        else:
            assert re.match(r"\w+", parameter.metavar)[0] in command.help


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run.yaml", "--host", "a"], "--hosts"),
        (["run.yaml", "--batch-size", "8"], "--set training.batch_size="),
        (["run.yaml", "--lr", "1"], "--set optimizer.args.lr="),
        (["run.yaml", "--set", "lr=1"], "did you mean optimizer.args.lr?"),
        (["run.yaml", "--hosts", "a", "b"], "join hosts by commas"),
        (["nets.py", "--lr", "1"], "go after --"),
        ([], "RUN_FILE"),
        (["run.yml"], "did you mean run.yaml?"),
        (["run.yaml", "--set", "data.train=null"], "data.train: is required"),
        (["run.yaml", "--env", "NOT_SET_ANYWHERE"], "is not set here"),
        (["run.yaml", "--set", "strategy.kind=parameter-server"], "needs a ps job"),
        (
            [
                *("run.yaml", "--set", "cluster={jobs: {worker: [a, b], ps: [c]}}", "--set"),
                "strategy={kind: parameter-server, mode: sync, backup_workers: 2}",
            ],
            "2 of 2 workers leaves none to wait for",
        ),
        (["run.yaml", "--set", "data.train={paths: none/*.npz}"], "no file matches none/*.npz"),
        (["run.yaml", "--set", "data.train={path: a.npz}"], "did you mean paths?"),
        (["run.yaml", "--require", "eval_accuracy"], "in quotes"),
        (["run.yaml", "--resume", "old"], "both a RUN_FILE and --resume"),
        (["run.yaml", "--set", "recovery.min_workers=2"], "more than the cluster's 1 worker"),
        (["run.yaml", "--run-dir", "."], "would overwrite"),
        (["run.yaml", "--require-fit", "--no-memory-check"], "needs the memory check"),
    ],
)
def test_bad_usage_is_exit_2_and_one_json_document(project, arguments, words):
    outcome = dlctl("train", *arguments, "--json", cwd=project)
    assert (outcome.code, outcome.json["status"], outcome.json["run_dir"]) == (2, "failed", None)
    assert words in outcome.json["error"]["message"]
    assert words in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert not (project / "runs").exists()


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert dlctl("init", cwd=tmp_path).code == 0
    assert len((tmp_path / "text.txt").read_text()) > 100_000
    (tmp_path / "model.py").write_text("mine")
    again = dlctl("init", cwd=tmp_path)
    assert (again.code, "overwrites nothing" in again.stderr) == (2, True)
    assert (tmp_path / "model.py").read_text() == (tmp_path / ".gitignore").read_text() == "mine"


def test_markup_and_control_codes_in_user_text_are_not_obeyed():
    shown = plain("[bold]a[/bold] \x1b[31mred\x1b[0m \x1b]0;title\x07\x1b[2J")
    assert (shown.plain, shown.spans) == (r"[bold]a[/bold] red \x1b]0;title\x07\x1b[2J", [])


def test_sparkline_averages_values_into_bars():
    assert sparkline(range(8), 20) == "▁▂▃▄▅▆▇█"
    assert sparkline([9, 9, 5, 5, 2, 2], 3) == "█▄▁"
    assert (sparkline([1, 1], 5), sparkline([], 5)) == ("▁▁", "")


def test_words_from_other_tools_lead_to_the_right_command(tmp_path):
    assert "dlctl train --resume RUN" in dlctl("resume", "latest", cwd=tmp_path).stderr
    assert dlctl("help", "stop", cwd=tmp_path).stdout.startswith("Usage: dlctl stop")


def test_a_terminal_gets_a_long_error_in_whole_words_and_a_pipe_gets_one_line(project):
    arguments = ["train", "run.yaml", "--set=strategy.kind=" + "very " * 12 + "wrong"]
    line = dlctl(*arguments, cwd=project).stderr.splitlines()[0]
    terminal = Terminal([*DLCTL, *arguments], project, dict(os.environ))
    assert terminal.finish() == 2 and len(line) > 160
    assert terminal.screen.split()[: len(line.split())] == line.split()


@pytest.mark.parametrize("template", ["chat", "classifier"])
def test_init_writes_a_valid_fine_tune(tmp_path, template):
    assert dlctl("init", f"--template={template}", cwd=tmp_path).code == 0
    config = load_run_file(tmp_path / "run.yaml", flags=[]).config
    assert config.pretrained and select_project_files(config, tmp_path).files
    assert {path.name for path in tmp_path.glob("*.[cj]s*")} == named_paths(config, tmp_path)


def test_wrapping_keeps_every_word():
    draw = random.Random(0)
    for _ in range(300):
        words = ["w" * draw.choice([1, 5, 9, 90]) + str(n) for n in range(draw.randint(1, 30))]
        text = "".join(draw.choice([" ", "  ", "\t", "\n", ": "]) + word for word in words)
        console = Console(file=io.StringIO(), width=80, force_terminal=True, force_interactive=True)
        print_wrapped(console, [plain(text)])
        lines = console.file.getvalue().splitlines()
        assert " ".join(lines).split() == text.split()
        assert all(len(line) <= 80 or len(line.split()) == 1 for line in lines), lines


def test_a_cluster_spec_may_come_through_a_pipe(tmp_path):
    ps, spec = [*DLCTL, "ps", "/dev/stdin"], "jobs: {worker: [localhost]}"
    done = subprocess.run(ps, input=spec, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "localhost" in done.stdout) == (0, True), done.stderr
