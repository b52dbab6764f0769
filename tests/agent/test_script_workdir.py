"""Tests of a script's working directory, including after its agent has died."""

import contextlib
import json
import os
import time
from types import SimpleNamespace

import pytest

from dlctl.agent import cleanup, network
from dlctl.agent.scripts.copy_transfer import CopyReceiver, folder_of_copy, read_copy
from dlctl.agent.scripts.output_copier import OutputCopier
from dlctl.agent.scripts.snapshots import find_snapshot
from dlctl.agent.storage.script_workdir import ScriptWorkdir, preserve_workdir
from dlctl.protocol import file_tree
from dlctl.protocol.file_tree import FileEntry
from dlctl.protocol.paths import agents_folder, work_folder
from tests.support import wait_until

ATTEMPT = {"generation": 0, "id": "first"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def new_agent(name):
    folder = agents_folder() / name
    (folder / "code").mkdir(parents=True)
    (folder / "code/train.py").touch()
    return folder


def started(name, paths):
    workdir = ScriptWorkdir(new_agent(name))
    cleanup.free_stable_paths(["run"])
    assert workdir.open("run", is_copy=False)
    workdir.begin_attempt(paths, ATTEMPT)
    return workdir, work_folder() / "run"


def test_a_dead_agent_gives_up_the_path_and_keeps_its_files():
    _, root = started("dead", ["ck"])
    (root / "ck").write_text("weights")
    started("next", ["ck"])
    assert os.listdir(root) == ["train.py"]
    assert (agents_folder() / "dead/left/code/ck").read_text() == "weights"
    cleanup.clean_host(agents_folder() / "cleaner", [])
    assert [*work_folder().iterdir(), *agents_folder().iterdir()] == []


def test_outputs_that_were_half_replaced_or_are_old_are_not_listed(monkeypatch):
    workdir, root = started("agent", ["ck"])
    (root / "ck").mkdir()
    (root / "ck/a").write_text("weights")
    listing = workdir.list_outputs(["ck"], 0, generation=0)
    assert listing["changed"] == ["ck", "ck/a"]
    assert workdir.list_outputs(["ck"], 0, generation=1)["entries"] == {}
    monkeypatch.setattr(file_tree, "create", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        workdir.replace_outputs(["ck"], listing["entries"], [], keep_local=False)
    preserve_workdir(agents_folder() / "agent")
    listing = ScriptWorkdir(agents_folder() / "agent").list_outputs(["ck"], 0, generation=0)
    assert (listing["attempt"], listing["entries"], listing["removed"]) == (None, {}, [])


def test_nothing_is_written_or_removed_through_a_link(tmp_path):
    workdir, root = started("agent", ["a/ck"])
    (outside := tmp_path / "outside/ck").mkdir(parents=True)
    (outside / "theirs").touch()
    (root / "a").symlink_to(outside.parent)
    wanted = {"a/ck/new": FileEntry("folder", 0o700, 0)}
    workdir.replace_outputs(["a/ck"], wanted, ["a/ck/theirs"], keep_local=False)
    assert (os.listdir(outside), os.listdir(root / "a/ck")) == (["theirs"], ["new"])


def test_what_an_output_links_to_is_an_output_too():
    workdir, root = started("agent", ["latest/best"])
    (root / "runs/3").mkdir(parents=True)
    for name in ("weights", "runs/3/log"):
        (root / name).touch()
    (root / "latest").symlink_to(root / "runs/3")
    (root / "runs/3/best").symlink_to("../../weights")
    listing = workdir.list_outputs(["latest/best"], 0, generation=0)
    assert list(listing["entries"]) == ["latest", "runs", "runs/3", "runs/3/best", "weights"]
    assert listing["others"] == ["runs/3/log"]


@pytest.mark.parametrize("is_copy", [False, True])
def test_files_that_were_too_large_to_fetch_are_inherited(is_copy):
    _, root = started("first", [])
    (root / "big").write_text("newer")
    folder = new_agent("second")
    assert cleanup.inherit_files(folder, ["first"], 0)
    workdir = ScriptWorkdir(folder)
    assert workdir.list_outputs([], 1, generation=0)["too_large"]
    workdir.open("run", is_copy)
    workdir.replace_outputs([], {"big": FileEntry("folder", 0o700, 0)}, [], keep_local=True)
    assert (root / "big").read_text() == "newer"
    assert (root / "big").samefile(agents_folder() / "first/left/code/big") != is_copy


def test_what_an_agent_of_version_0_1_0_left_is_listed():
    (root := agents_folder() / "old/left/code/ck").mkdir(parents=True)
    for name in ("given", "new"):
        (root / name).touch()
        os.utime(root / name, ns=(5, 5))
    latest = {"ck/given": [0, 5, 5], "ck/deleted": [0, 5, 5]}
    (root.parents[1] / "worked-in.json").write_text(json.dumps({"first": {}, "latest": latest}))
    listing = ScriptWorkdir(agents_folder() / "old").list_outputs(["ck"], 0, generation=3)
    assert (listing["changed"], listing["removed"]) == (["ck", "ck/new"], ["ck/deleted"])


def test_a_save_just_before_the_exit_is_kept_if_a_lost_hosts_copy_is_newer(tmp_path):
    workdir, root = started("agent", ["ck"])
    folder, tasks = agents_folder() / "agent", [SimpleNamespace(heartbeat=dict)]
    listener = network.listen("127.0.0.1", 0)
    receiver = CopyReceiver(listener, "key", tmp_path / folder_of_copy("h1"))
    copier = OutputCopier(folder, workdir, ["ck"], listener.getsockname(), "key", tasks.copy)

    def goes_back(copied_at):
        lost = {"saved_at": copied_at, "current_at": copied_at}
        return bool(find_snapshot(folder, root, workdir.scan_outputs(["ck"]), 0, lost))

    with contextlib.closing(receiver), contextlib.closing(copier):
        (root / "ck").write_text("step 1")
        wait_until(lambda: read_copy(tmp_path, "h1") and any(folder.rglob("index.json")))
        before_the_save = time.time()
        (root / "ck").write_text("step 20")
        tasks.clear()
        wait_until(lambda: not goes_back(time.time()), what="the save to be noticed")
        assert goes_back(before_the_save)
