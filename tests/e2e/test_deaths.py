"""Kills a process at each point where a run's state is moved, and checks that nothing is lost.

tests/training/test_hooks_and_faults.py does the same for the steps of saving a checkpoint.
"""

import os
import shutil

import pytest
from safetensors.torch import load_file

from tests.support import PROJECT, command, wait_until
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.slow

# Python loads this into the launcher, the agents and the tasks. The first to reach the point dies.
KILLER = """
import os, re, sys
def die_there(event, arguments):
    if event == {event!r} and re.search({pattern!r}, " ".join(map(str, arguments[:2]))):
        try:
            os.mkdir({mark!r})
        except FileExistsError:
            return
        os.kill(os.getpid(), 9)
sys.addaudithook(die_there)
"""
POINTS = {
    "uploading": ("os.rename", r"agents/.*/step-0+5-.*/shard-0\.json$"),
    "copying between hosts": ("os.rename", r"agents/.*/step-0+5-.*/\.shard-0\.\d+\.partial"),
    "restarting": ("os.rename", r"out/run\.backup\.yaml$"),
    "fetching a checkpoint": ("os.rename", r"out/checkpoints/step-0+10-.*/course\.json$"),
    "cleaning": ("shutil.rmtree", r"out/checkpoints/step-"),
    "writing the model": ("os.rename", r"trained/model\.safetensors$"),
    "fetching outputs": ("os.rename", r"out/outputs/step 8 on 0$"),
}
QUICK = ["--no-memory-check", "--json"]


@pytest.fixture(scope="module")
def first_epoch(tmp_path_factory, isolated_environment):
    folder = tmp_path_factory.mktemp("first") / "out"
    settings = ["training.epochs=1", "hooks=[watchers.py:Receipts]", "checkpoint.keep=1"]
    flags = [f"--set={each}" for each in [*settings, "recovery={}"]]
    train = ["train", "run.yaml", f"--run-dir={folder}", "--hosts=localhost*2"]
    assert command.dlctl(*train, *QUICK, *flags, cwd=PROJECT).code == 0
    return folder


@pytest.mark.parametrize("point", POINTS)
def test_a_death_at_each_point(first_epoch, lab, tmp_path, point):
    run, mark = shutil.copytree(first_epoch, tmp_path / "out"), tmp_path / "died"
    event, pattern = POINTS[point]
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        KILLER.format(event=event, pattern=pattern, mark=str(mark))
    )
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    resume = ["train", "--resume=out", "--set=training.epochs=2", *QUICK]
    if point == "copying between hosts":
        resume += ["--hosts=h1,h2", f"--env=PYTHONPATH={site}"]

    outcome = lab.dlctl(*resume, cwd=tmp_path, env={"PYTHONPATH": path})
    assert mark.exists() and "Traceback" not in outcome.stderr, outcome
    if outcome.code:
        outcome = lab.dlctl(*resume, cwd=tmp_path)
    assert outcome.code == 0, outcome
    plain = train_plainly(nets.mlp, sets.points(), 8)
    assert_same_weights(load_file(run / "model.safetensors"), plain)
    steps = {each.name for each in (run / "outputs").glob("step *")}
    assert steps == {f"step {step} on {rank}" for step in range(1, 11) for rank in (0, 1)}
    assert len(list((run / "checkpoints").iterdir())) == 1
    assert list(run.rglob(".*")) == []
    wait_until(lambda: not lab.processes(), 20, "the hosts' processes to end")
