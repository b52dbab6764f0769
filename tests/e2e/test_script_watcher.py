"""Tests what a script gets without a change: the watcher, figures, stacks and signals."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import dlctl
from tests.support import command, wait_until
from tests.support.command import events_of

TRAINS = """
import json, os, time, torch
torch.manual_seed(0)
weights = [torch.nn.Parameter(torch.randn(3)) for _ in range(2)]
optimizers = [torch.optim.Adam([each]) for each in weights]
for step in range(1, 31):
    for weight, optimizer in zip(weights, optimizers):
        (weight * torch.randn(3)).sum().backward()
        optimizer.step()
    with open(os.environ.get("DLCTL_METRICS", os.devnull), "a") as file:
        print(json.dumps({"step": step, "loss": 1 / step + int(os.environ["RANK"])}), file=file)
    time.sleep(0.05)
print([each.tolist() for each in weights])
"""
LOOKS_AROUND = """
import json, os, subprocess, sys
facts = "[getattr(sys, 'mine', None), any('dlctl' in m for m in sys.modules), sys.path[1:]]"
child = subprocess.check_output([sys.executable, "-c", f"import sys; print({facts})"])
print(json.dumps([eval(facts), eval(child), "DLCTL_WATCHER" in os.environ]))
"""
SAVES_AT_CTRL_C = """
import subprocess, sys, time
child = sys.argv[1:] or subprocess.Popen([sys.executable, __file__, "child"])
try:
    print("ready", flush=True)
    time.sleep(200)
except KeyboardInterrupt:
    time.sleep(len(sys.argv) - 1)  # the child is slower than its parent
    open(f"saved-{len(sys.argv)}", "w").close()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "prøject").mkdir()
    monkeypatch.chdir(tmp_path / "prøject")
    return tmp_path / "prøject"


def log_of(folder, rank=0):
    path = folder / f"out/logs/worker-{rank}.log"
    return path.read_text() if path.exists() else ""


def test_steps_and_metrics_are_seen_and_the_result_is_unchanged(folder):
    ending = """
from torch.utils.tensorboard import SummaryWriter
open(os.environ["DLCTL_METRICS"], "a").write('oops\\n{"of_rank_%s": 7}' % os.environ["RANK"])
with SummaryWriter("tb") as writer:
    writer.add_scalar("eval/accuracy", 0.9, 30)
"""
    (folder / "a.py").write_text(TRAINS + ending)
    flags = ["--run-dir=out", "--nproc-per-node=2", "--json", "--require=eval/accuracy>=0.9"]
    outcome = command.dlctl("train", "a.py", *flags, "--require=loss<0.01", cwd=folder)
    assert (outcome.code, "loss is 0.0333333333" in outcome.stderr) == (5, True), outcome
    metrics = {"loss": 1 / 30, "of_rank_0": 7, "of_rank_1": 7, "eval/accuracy": 0.9}
    assert (outcome.json["steps"], outcome.json["metrics"]) == (30, metrics)
    assert "worker:1: skipped 1 line that is not a JSON object, from line 31" in outcome.stderr
    assert " steps/s" in (page := (folder / "out/report.html").read_text().replace(">", " "))
    assert "eval/accuracy" in page
    assert "loss 0.03333" in command.dlctl("status", "out", cwd=folder).stdout
    alone = subprocess.check_output([sys.executable, "-c", TRAINS], env=os.environ | {"RANK": "0"})
    assert log_of(folder).splitlines()[0] == alone.decode().strip()


def test_the_live_view_shows_the_speed_and_the_figures(lab, folder):
    ending = "from torch.utils.tensorboard import SummaryWriter as W\n"
    ending += "with W('tb') as writer: writer.add_scalar('score', 3, 1)\ntime.sleep(200)"
    (folder / "a.py").write_text(TRAINS + ending)
    terminal = lab.in_terminal("train", "a.py", "--hosts=h1", "--run-dir=out", cwd=folder)
    wanted = re.compile(r"step 30  [\d.]+ steps/s *\nloss 0.03333  score 3")
    assert any(map(wanted.search, terminal.screens())), terminal.screen
    stop = lab.start("stop", "out", cwd=folder)
    assert (terminal.finish(), command.finish(stop).code) == (143, 0)


@pytest.mark.parametrize("watch", [True, False])
def test_the_users_sitecustomize_and_child_processes_are_left_alone(folder, watch):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(
        "import sys; sys.mine = getattr(sys, 'mine', 0) + 1"
    )
    (folder / "a.py").write_text(LOOKS_AROUND)
    dlctl.train("a.py", env=["PYTHONPATH=site"], overrides={"script.watch": watch}, run_dir="out")
    script, child, has_variable = json.loads(log_of(folder))
    assert (script[:2], child[:2], has_variable) == ([1, watch], [1, False], False)
    assert script[2] == child[2]


COLLECTS = """
import gc, json, weakref
class Node: pass
node = Node(); node.itself = node; alive = weakref.ref(node)
%s
import torch
del node
gc.collect()
print(json.dumps([torch.saw_collector, gc.isenabled(), alive() is None]))
"""


@pytest.mark.parametrize(
    ("before", "afterwards"),
    [("", [True, True]), ("gc.disable()", [False, True]), ("gc.freeze()", [True, False])],
)
def test_the_collector_rests_while_torch_is_imported_and_is_then_as_the_script_had_it(
    folder, before, afterwards
):
    (folder / "torch.py").write_text("import gc; saw_collector = gc.isenabled()")
    (folder / "a.py").write_text(COLLECTS % before)
    dlctl.train("a.py", run_dir="out")
    assert json.loads(log_of(folder)) == [False, *afterwards]


def test_the_scripts_garbage_is_freed_by_the_import(folder):
    (folder / "torch.py").write_text("saw_collector = None")
    (folder / "a.py").write_text((COLLECTS % "del node").replace("del node\ngc.collect()\n", ""))
    dlctl.train("a.py", run_dir="out")
    assert json.loads(log_of(folder)) == [None, True, True]


def test_a_watcher_that_cannot_load_gives_one_warning(folder):
    (folder / "torch.py").write_text("ancient = True")
    (folder / "a.py").write_text("import torch; print(torch.ancient)")
    result = dlctl.train("a.py", nproc_per_node=2, run_dir="out")
    assert (result.status, log_of(folder, 1)) == ("succeeded", "True\n")
    [warning] = result.warnings
    assert "the watcher failed with ModuleNotFoundError" in warning


def test_stacks_are_grouped_even_while_the_gil_is_held(folder):
    (folder / "é.py").write_text(
        "import ctypes, os, time\n"
        "def hold():\n"
        "    while True: ctypes.PyDLL(None).sleep(200)\n"
        "print('ready')\n"
        "hold() if os.environ['RANK'] == '1' else time.sleep(200)"
    )
    launcher = command.start("train", "é.py", "--nproc-per-node=3", "--run-dir=out", cwd=folder)
    try:
        wait_until(lambda: all(log_of(folder, rank) for rank in range(3)))
        assert command.dlctl("stacks", "out", cwd=folder).stdout.splitlines() == [
            "worker:0 on localhost, worker:2 on localhost",
            '  File "é.py", line 5, in <module>',
            "",
            "worker:1 on localhost",
            '  File "é.py", line 5, in <module>',
            '  File "é.py", line 3, in hold',
            "",
            "3 tasks in 2 places; the most recent call is last",
        ]
    finally:
        launcher.terminate()
        command.finish(launcher)
    ended = command.dlctl("stacks", "out", cwd=folder)
    assert (ended.code, "it has stopped" in ended.stderr) == (2, True)


def test_stacks_of_a_run_file_do_not_disturb_it(lab, project):
    flags = ["--hosts=h1,h2", "--run-dir=out", "--set=training.epochs=100000"]
    launcher = lab.start("train", "run.yaml", *flags, cwd=project)
    wait_until(lambda: events_of(project / "out", "progress"))
    tasks = lab.dlctl("stacks", "out", "--json", cwd=project).json["tasks"]
    launcher.terminate()
    assert [(each["task"], each["host"]) for each in tasks] == [
        ("worker:0", "h1"),
        ("worker:1", "h2"),
    ]
    assert all('File "dlctl/training/trainer.py"' in each["stack"] for each in tasks)
    assert (command.finish(launcher).code, events_of(project / "out", "fault")) == (143, [])


def test_ctrl_c_reaches_the_whole_process_group_as_sigint(folder):
    (folder / "a.py").write_text(SAVES_AT_CTRL_C)
    launcher = command.start("train", "a.py", "--run-dir=out", cwd=folder)
    wait_until(lambda: log_of(folder).count("ready") == 2)
    launcher.send_signal(signal.SIGINT)
    assert command.finish(launcher).code == 130
    assert sorted(os.listdir(folder / "out/outputs")) == ["saved-1", "saved-2"]


def test_programs_that_are_not_python(folder):
    script = folder / "run it.sh"
    script.write_text('#!/bin/sh\necho "$RANK $WORLD_SIZE $1"; python3 -c "print(1)"\n')
    with pytest.raises(dlctl.TrainingError, match="Permission denied\n  make it executable"):
        dlctl.train("run it.sh", no_python=True)
    with pytest.raises(dlctl.TrainingError, match="on the host's PATH"):
        dlctl.train("no-such-program", no_python=True)
    script.chmod(0o755)
    result = dlctl.train(script, no_python=True, args=["$HOME"], nproc_per_node=2, run_dir="out")
    assert (log_of(folder, 1), result.warnings) == ("1 2 $HOME\n1\n", [])
    outcome = command.dlctl("train", "--no-python", "printenv", "--", "WORLD_SIZE", cwd=folder)
    assert "[worker:0] 1\n" in outcome.stdout


@pytest.mark.parametrize("count", ["cpu", "auto"])
def test_a_task_for_each_core(folder, count):
    (folder / "a.py").write_text("import os; print(os.environ['WORLD_SIZE'])")
    dlctl.train("a.py", nproc_per_node=count, env=["CUDA_VISIBLE_DEVICES="], run_dir="out")
    [host] = events_of(folder / "out", "host")
    assert 1 <= int(log_of(folder)) == host["resources"]["cores"] <= os.cpu_count()


@pytest.mark.parametrize(
    "rest",
    [
        "step = torch.compile(optimizer.step, backend='eager')\n"
        "for _ in range(120): step(); time.sleep(0.1)",
        "os.execv(sys.executable, [sys.executable, '-c', 'import time; time.sleep(12)'])",
    ],
    ids=["compiled", "exec"],
)
@pytest.mark.slow
def test_steps_that_can_no_longer_be_seen_are_no_hang(folder, rest):
    (folder / "a.py").write_text(
        "import os, sys, time, torch\n"
        "(weight := torch.nn.Parameter(torch.ones(1))).sum().backward()\n"
        "(optimizer := torch.optim.SGD([weight], 0.1)).step()\n"
        f"time.sleep(0.5)\n{rest}"
    )
    assert dlctl.train("a.py", overrides={"recovery.hang_timeout": "10s"}).status == "succeeded"
