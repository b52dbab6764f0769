"""A run folder with a truncated, zeroed or missing file can still be read, and resumed."""

import shutil

import pytest
import typer
from safetensors.torch import load_file

import dlctl
from dlctl.cli.app import app
from dlctl.errors import DlctlError, SpecError
from dlctl.launch.resume import load_resumed
from dlctl.records.folder import RunFolder
from tests.support import PROJECT
from tests.support.command import events_of
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.processes


def zeroed_in_the_middle(data):
    third = len(data) // 3
    return data[:third] + bytes(third) + data[2 * third :]


DAMAGE = {
    "missing": None,
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "truncated at a line's end": lambda data: data[: data.rfind(b"\n", 0, len(data) // 2) + 1],
    "zeroed": lambda data: bytes(len(data)),
    "zeroed at the start": lambda data: bytes(len(data) // 8) + data[len(data) // 8 :],
    "zeroed in the middle": zeroed_in_the_middle,
}
COMMAND = typer.main.get_command(app)
FILES = ["events.jsonl", "run.yaml", "run.backup.yaml", "logs/worker-0.log", "report.html"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, isolated_environment):
    """Return a run that was resumed once, so its checkpoint is not of the first generation."""
    folder, quick = tmp_path_factory.mktemp("finished") / "run", {"memory_check": False}
    dlctl.train(PROJECT / "run.yaml", overrides={"training.epochs": 1}, run_dir=folder, **quick)
    dlctl.train(resume=folder, overrides={"training.epochs": 2}, **quick)
    return folder


def damaged(finished, tmp_path, name, damage):
    folder = shutil.copytree(finished, tmp_path / "runs" / "run")
    path = folder / name
    path.write_bytes(DAMAGE[damage](path.read_bytes())) if DAMAGE[damage] else path.unlink()
    return folder


def run_command(*words):
    """Run a command in this process, so that any exception but a DlctlError fails the test."""
    try:
        COMMAND(list(words), prog_name="dlctl", standalone_mode=False)
    except DlctlError as error:
        return error
    return None


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_every_command_reads_it(finished, tmp_path, monkeypatch, capsys, name, damage):
    folder = damaged(finished, tmp_path, name, damage)
    monkeypatch.chdir(tmp_path)
    assert run_command("runs") is None
    assert "\nrun " in capsys.readouterr().out
    for command in ("status", "report"):
        assert run_command(command, "run") is None
    for command in ("logs", "attach"):
        run_command(command, "run")
    file, _ = load_resumed("run", False, flags={})
    assert file.config == load_resumed(finished, False, flags={})[0].config
    assert (folder / "run.yaml").read_bytes() == (finished / "run.yaml").read_bytes()


def test_the_events_may_lack_any_one_line(finished, tmp_path, monkeypatch):
    folder = shutil.copytree(finished, tmp_path / "run")
    lines = (finished / "events.jsonl").read_bytes().splitlines(keepends=True)
    for lost in range(len(lines)):
        (folder / "events.jsonl").write_bytes(
            b"".join([*lines[:lost], b"[]\n", *lines[lost + 1 :]])
        )
        assert run_command("report", str(folder)) is None
        assert load_resumed(folder, False, flags={})[0].config.training.epochs == 2


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_it_resumes_from_its_checkpoint_without_its_events(finished, tmp_path, damage):
    folder = damaged(finished, tmp_path, "events.jsonl", damage)
    result = dlctl.train(resume=folder, overrides={"training.epochs": 3}, memory_check=False)
    plain = train_plainly(nets.mlp, sets.points(), 4, epochs=3)
    assert_same_weights(load_file(folder / "model.safetensors"), plain, 0)
    assert events_of(folder, "plan")[-1]["start"]["step"] == 20
    assert (result.steps, RunFolder(folder).last_generation) == (30, 2)


def test_an_older_folder_that_has_no_backup_says_how_to_replace_its_run_file(finished, tmp_path):
    folder = damaged(finished, tmp_path, "run.yaml", "zeroed")
    (folder / "run.backup.yaml").unlink()
    with pytest.raises(SpecError, match="put the run file that you trained with there"):
        load_resumed(folder, False, flags={})


def test_an_interrupted_code_update_is_completed(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished, tmp_path / "run"))
    folder.code.rename(folder.path / ".code.old")
    folder.new_code.mkdir()
    (folder.new_code / "new.py").touch()
    assert [each.name for each in RunFolder.find(folder.path).code.iterdir()] == ["new.py"]
