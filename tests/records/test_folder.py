"""A new run gets a folder of its own, and overwrites nothing."""

import pytest

from dlctl.errors import SpecError
from dlctl.records.folder import RunFolder, is_run_folder


def test_runs_of_the_same_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "20260101-000000")
    paths = [RunFolder.claim(None, "a").path for _ in range(2)]
    assert paths == [tmp_path / "runs/a-20260101-000000", tmp_path / "runs/a-20260101-000000-2"]
    assert all(map(is_run_folder, paths))


def test_nothing_is_overwritten(tmp_path):
    RunFolder.claim(tmp_path / "run", "a")
    with pytest.raises(SpecError, match="already holds a run"):
        RunFolder.claim(tmp_path / "run", "a")
    (tmp_path / "run.yaml").write_text("mine")
    with pytest.raises(SpecError, match=r"has a run\.yaml of its own"):
        RunFolder.claim(tmp_path, "a")
    with pytest.raises(SpecError, match="cannot make the run folder"):
        RunFolder.claim(tmp_path / "run.yaml/below", "a")
    assert (tmp_path / "run.yaml").read_text() == "mine"


def test_discarding_removes_only_what_was_made(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "a/b"):
        RunFolder.claim(path, "a").discard()
        assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]
