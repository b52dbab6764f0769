"""A running script's outputs are copied only when they are whole."""

import stat
from types import SimpleNamespace

import pytest

from dlctl.agent.scripts.settled_outputs import SettledOutputs


class Script:
    """This simulates a script's files and steps, and keeps what would have been copied."""

    def __init__(self, *existing):
        self.now, self.last_step, self.files, self.open, self.copy = 0.0, None, {}, set(), {}
        self.torn, self.open_checks = set(), 0
        self.write(*existing)
        self._settled = SettledOutputs(self.files, 0)

    def write(self, *names, size=1 << 20):
        for name in names:
            fields = {"st_ino": 1, "st_size": size, "st_mtime_ns": self.now}
            self.files[name] = SimpleNamespace(st_mode=stat.S_IFREG, **fields)

    def run(self, seconds, *, steps=True, each=lambda: None):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.last_step = self.now - 0.1 if steps else self.last_step
            each()
            checks = self._open_files, self.torn.intersection
            if change := self._settled.poll(self.files, self.now, self.last_step, *checks):
                kept = [name for name in self.copy if name in self.files or not change.may_delete]
                self.copy = {name: self.copy[name] for name in kept}
                self.copy |= {name: self.files[name].st_mtime_ns for name in change.names}
                self._settled.note_copied(change, self.now)
        return sorted(self.copy)

    def _open_files(self):
        self.open_checks += 1
        return self.open


@pytest.mark.parametrize("sees_steps", [True, False])
def test_a_save_that_pauses_half_way_replaces_nothing(sees_steps):
    script = Script()
    script.write("o/ck-1/model", "o/ck-1/optimizer", "o/latest")
    first = script.run(3, steps=sees_steps)
    assert first == ["o/ck-1/model", "o/ck-1/optimizer", "o/latest"]
    del script.files["o/ck-1/model"], script.files["o/ck-1/optimizer"]
    assert script.run(5, steps=False) == first
    script.write("o/ck-2/model")
    assert script.run(100, steps=False) == first
    script.write("o/ck-2/optimizer", "o/latest")
    assert script.run(3, steps=False) == ["o/ck-2/model", "o/ck-2/optimizer", "o/latest"]


def test_a_folder_that_is_written_in_place_is_never_half_new():
    script = Script()
    script.write("o/model", "o/optimizer")
    script.run(3)
    script.write("o/model")
    script.run(600, steps=False)
    assert script.copy == {"o/model": 0, "o/optimizer": 0}
    script.write("o/optimizer")
    script.run(2)
    assert script.copy == {"o/model": 3, "o/optimizer": 603}


def test_an_async_save_waits_for_its_usual_files_even_after_a_restart():
    script = Script("o/step_1/shard", "o/step_1/.metadata")
    script.write("o/step_2/shard")
    assert script.run(60) == []
    script.write("o/step_2/.metadata")
    assert script.run(2) == ["o/step_2/.metadata", "o/step_2/shard"]


def test_an_open_file_is_not_whole():
    script = Script()
    script.write("o/model")
    script.open = {"o/model"}
    assert script.run(600) == []
    script.open = set()
    assert script.run(31) == ["o/model"]


@pytest.mark.parametrize("sees_steps", [True, False])
def test_open_files_are_listed_once_for_a_save(sees_steps):
    script = Script()
    script.run(1, steps=sees_steps)
    script.write("o/ck-1/model")
    assert (script.run(4, steps=sees_steps), script.open_checks) == (["o/ck-1/model"], 1)


@pytest.mark.parametrize("is_async", [True, False])
def test_a_file_that_a_dying_script_has_closed_is_not_whole(is_async):
    script = Script("o/model")
    script.run(1)
    script.write("o/model")
    script.open.add("o/model")
    script.torn.add("o/model")
    script.run(3, steps=is_async)
    script.open.clear()
    assert script.run(60, steps=False) == []


@pytest.mark.parametrize(("sees_steps", "seconds"), [(True, 2), (False, 125)])
def test_a_file_that_has_only_shrunk_is_copied_as_the_script_goes_on(sees_steps, seconds):
    script = Script("o/state")
    script.run(1, steps=sees_steps)
    script.write("o/state")
    script.torn.add("o/state")
    assert script.run(seconds, steps=sees_steps) == ["o/state"]


@pytest.mark.parametrize("sees_steps", [True, False])
def test_a_file_that_is_kept_open_holds_up_no_checkpoint(sees_steps):
    script = Script()
    script.open = {"o/metrics.json"}
    script.write("o/ck-1/model")
    for _ in range(4):
        script.write("o/metrics.json")
        copied = script.run(3, steps=sees_steps)
    assert copied == ["o/ck-1/model"]


@pytest.mark.parametrize("restless", ["o/train.log", "o/tb/events.out.tfevents.1", "o/status.json"])
def test_a_file_that_always_changes_holds_up_no_checkpoint(restless):
    script = Script()
    script.write("o/ck-1/model")
    assert script.run(7, each=lambda: script.write(restless)) == ["o/ck-1/model"]


def test_checkpoints_that_follow_each_other_closely_are_copied_whole():
    script = Script()

    def save():
        script.write(f"o/ck-{script.now * 2:.0f}/model", f"o/ck-{script.now * 2 - 1:.0f}/optimizer")

    copied = script.run(10, each=save)
    models = [name for name in copied if name.endswith("model")]
    assert models and all(name.replace("model", "optimizer") in copied for name in models)
