"""Tests what is kept, and what is reported, when a run is interrupted at its start or end."""

import psutil
import pytest

from tests.support import command, wait_until

pytestmark = pytest.mark.slow

TRAIN = ["train", "run.yaml", "--json", "--no-memory-check", "--run-dir=out"]


def slow_to_import(project, then="time.sleep(600)"):
    """Return flags that stall the import of torch, and a function that waits for that process."""
    folder, mark = project.parent / "site", project.parent / "importing"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'torch' in sys.argv:\n"
        f"    open({str(mark)!r}, 'w').write(str(os.getpid()))\n"
        f"    {then}\n"
    )
    return [f"--env=PYTHONPATH={folder}"], lambda: int(
        wait_until(lambda: mark.exists() and mark.read_text())
    )


def test_a_launcher_that_is_killed_before_any_task_starts(project):
    flags, importing = slow_to_import(project)
    launcher = command.start(*TRAIN, *flags, cwd=project)
    importer = psutil.Process(importing())
    launcher.kill()
    command.finish(launcher)
    for arguments in (["status", "out"], ["attach", "out"], ["train", "--resume=out"]):
        outcome = command.dlctl(*arguments, cwd=project)
        printed = outcome.stdout + outcome.stderr
        assert "the same `dlctl train` command again" in printed and "--resume" not in printed
    assert command.dlctl(*TRAIN, cwd=project).code == 0
    importer.wait(30)


def test_a_host_that_kills_the_import_of_torch_is_not_told_to_repair_it(project):
    flags, _ = slow_to_import(project, then="os.kill(os.getpid(), 9)")
    outcome = command.dlctl(*TRAIN, *flags, cwd=project)
    assert outcome.code == 4
    assert "killed by SIGKILL" in outcome.stderr and "repair" not in outcome.stderr


def test_stop_does_not_wait_for_the_launch(project):
    flags, importing = slow_to_import(project)
    launcher = command.start(*TRAIN, *flags, cwd=project)
    importing()
    stop = command.dlctl("stop", "out", "--json", cwd=project)
    assert (stop.code, stop.json["status"]) == (0, "stopped")
    assert command.finish(launcher).code == 143


def test_outputs_that_cannot_be_fetched_stay_on_the_host(lab, project):
    blocker = {"factory": "fatal_hooks.py:BlocksOutputs", "args": {"path": f"{project}/runs/out"}}
    train = ["train", "--json", "--no-memory-check"]
    stopper = "{factory: watchers.py:At, args: {do: stop, rank: 0, step: 15}}"
    hooks = f"--set=hooks=[watchers.py:Receipts, {blocker}, {stopper}]"
    outcome = lab.dlctl(*train, "run.yaml", "--run-dir=runs/out", "--hosts=h1", hooks, cwd=project)
    assert (outcome.code, outcome.json["status"]) == (4, "failed")
    assert "this fetches them: dlctl train --resume runs/out" in outcome.json["error"]["message"]
    assert lab.dlctl("clean", "--hosts=h1", cwd=project).code == 0

    (project / "runs/out/outputs").unlink()
    assert lab.dlctl(*train, "--resume=out", cwd=project).code == 0
    steps = {each.name for each in (project / "runs/out/outputs").glob("step *")}
    assert steps == {f"step {step} on 0" for step in range(1, 16)}
    wait_until(lambda: not lab.agent_folders())
