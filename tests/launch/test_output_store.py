"""Tests the run folder's copy of a script's outputs."""

import copy
import hashlib
import itertools
import os

import pytest

from dlctl.launch.jobs.output_store import Manifest, OutputStore
from dlctl.protocol.file_tree import FileEntry
from dlctl.records.folder import RunFolder

FOLDER = FileEntry("folder", 0o755, 1)


class Crash(BaseException):
    pass


def file(text):
    return FileEntry("file", 0o644, 7, hashlib.sha256(text.encode()).hexdigest(), len(text))


def link(target):
    return FileEntry("link", 0o777, 7, target)


def store_outputs(path, entries):
    def download(name, entry, destination):
        destination.parent.mkdir(exist_ok=True)
        destination.write_text(next(text for text in ("old", "new") if file(text) == entry))

    store = OutputStore(RunFolder(path))
    before = store.load()
    after = copy.deepcopy(before)
    after.entries = entries
    store.commit(before, after, download)


def test_a_crash_at_any_step_leaves_the_old_outputs_or_the_new(tmp_path, monkeypatch):
    old = {"a": file("old"), "b": file("old"), "gone": FOLDER}
    new = {"a": file("new"), "b": file("new"), "c": file("old"), "out": link("/")}
    outcomes = []
    for fatal in itertools.count():
        (run := tmp_path / str(fatal)).mkdir()
        store_outputs(run, old)
        steps = itertools.count()

        def crashing(function, steps=steps, fatal=fatal):
            def step(*arguments, **options):
                if next(steps) >= fatal:
                    raise Crash
                return function(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "link", "symlink", "utime", "unlink", "rmdir"):
                patch.setattr(os, name, crashing(getattr(os, name)))
            try:
                store_outputs(run, new)
                break
            except Crash:
                pass
        outcomes.append([old, new].index(OutputStore(RunFolder(run)).load().entries))
        store_outputs(run, new)
        assert sorted(os.listdir(run)) == [".outputs.json", "outputs"]
    assert set(outcomes) == {0, 1}


def test_no_link_in_the_run_folder_leads_out_of_the_outputs(tmp_path):
    links = {"a/up": link(".."), "a/out": link("up/.."), "root": link("/"), "loop": link("loop")}
    store_outputs(tmp_path, {"a": FOLDER, **links})
    assert [name for name in links if (tmp_path / "outputs" / name).is_symlink()] == [
        "a/up",
        "loop",
    ]
    assert OutputStore(RunFolder(tmp_path)).load().entries == {"a": FOLDER, **links}


@pytest.mark.parametrize("manifest", ["intact", "torn", "absent, as in version 0.1.0"])
def test_what_the_user_changed_in_the_outputs_is_kept(tmp_path, manifest):
    store_outputs(tmp_path, {name: file("old") for name in ("kept", "deleted", "edited")})
    (tmp_path / "outputs/deleted").unlink()
    (tmp_path / "outputs/edited").write_text("new")
    if manifest != "intact":
        path = tmp_path / ".outputs.json"
        os.truncate(path, 20) if manifest == "torn" else path.unlink()
    found = OutputStore(RunFolder(tmp_path)).load().entries
    assert (sorted(found), found["kept"]) == (["edited", "kept"], file("old"))
    assert found["edited"].content == file("new").content


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_lowest_ranks_change_wins_whichever_host_is_fetched_first(order):
    given = {"both": file(""), "stale": file(""), "shard": file("")}
    changes = [
        {"both": file("0"), "x": FOLDER, "x/0": file("0"), "y": link("/")},
        {"both": file("1"), "x": file("1"), "y": FOLDER, "y/1": file("1"), "shard": file("1")},
    ]
    manifest = Manifest(dict(given))
    for rank in order:
        listed, removed = given | changes[rank], ["stale"] if rank == 0 else []
        listed = {name: entry for name, entry in listed.items() if name not in removed}
        manifest.merge("attempt", rank, listed, list(changes[rank]), removed)
    assert (manifest.entries, manifest.removed) == (changes[0] | {"shard": file("1")}, ["stale"])
