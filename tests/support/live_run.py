"""This module starts a run that trains until the test ends it, so that faults can be injected."""

import contextlib
import json
import os
import signal

import psutil
import torch
from safetensors.torch import load_file

from tests.support import wait_until
from tests.support.command import events_of

COUNTING = {
    "model": "nets.py:Counter",
    "loss": "nets.py:Total",
    "data": {"train": "sets.py:numbered"},
    "optimizer.args.lr": 1,
}


class LiveRun:
    """This is a run on a lab's hosts. It ends when the file `end_mark` is created."""

    def __init__(self, lab, project, settings, name="out"):
        self.lab, self.project, self.folder = lab, project, project / name
        self.end_mark = project.parent / f"end-{self.folder.name}"
        until = {"factory": "watchers.py:Until", "args": {"file": str(self.end_mark)}}
        settings = {"hooks": [until], "training.epochs": 10**6, "recovery": {}} | settings
        flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        self.train = ["train", "run.yaml", "--json", "--no-memory-check", "--run-dir", name, *flags]

    def start(self, *arguments):
        return self.lab.start(*arguments, cwd=self.project)

    def dlctl(self, *arguments):
        return self.lab.dlctl(*arguments, cwd=self.project)

    def events(self, type=None):
        return events_of(self.folder, type)

    def pid_of(self, task):
        """Return the task's pid in the newest generation, once its host has reported it."""

        def pids():
            newest = self.generation
            started = (e for e in self.events("started") if e["generation"] == newest)
            return [event["pid"] for event in started if event["task"] == task]

        return wait_until(pids)[-1]

    def kill_supervisor(self):
        pid = self.events("supervisor")[-1]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid))

    def wait_for_steps(self, generation=0, seconds=60):
        """Wait for new steps from this generation or a later one. Return the workers' hosts."""

        def progress_events():
            return [event for event in self.events("progress") if event["generation"] >= generation]

        def has_more():
            assert self.events()[-1:] != self.events("end")[-1:] or not self.events(), (
                self.events()[-1]
            )
            return len(progress_events()) > before

        before = len(progress_events())
        wait_until(has_more, seconds, f"steps of generation {generation}")
        return [
            task["host"]
            for task in self.events("generation")[-1]["tasks"]
            if task["role"] == "worker"
        ]

    @property
    def generation(self):
        return self.events("generation")[-1]["generation"]

    def faults(self):
        return [event["error"]["message"] for event in self.events("fault")]

    def assert_each_example_counted_once_an_epoch(self, result):
        counts = torch.cat(list(load_file(self.folder / "model.safetensors").values()))
        assert (counts.max() - counts.min() <= 1, counts.sum()) == (True, result["examples"])

    def assert_each_event_recorded_once(self):
        offsets = [(event["host"], *event["spool"]) for event in self.events() if "spool" in event]
        assert len(set(offsets)) == len(offsets)

    def assert_nothing_left(self):
        wait_until(lambda: not self.lab.processes(), 10, "the hosts' processes to end")
        assert self.lab.agent_folders() == []
        assert list(self.folder.rglob(".*")) == []


class RunOnHosts(LiveRun):
    """This is the same run, as the newest journal on its hosts shows it."""

    def __init__(self, run):
        vars(self).update(vars(run))
        self._launch = run.events("run")[-1]["launch"]

    def events(self, type=None):
        with contextlib.suppress(FileNotFoundError):  # the launcher is replacing the journal
            paths = [each / "journal/head.json" for each in self.agent_folders()]
            heads = {
                path: json.loads(path.read_text())["segments"] for path in paths if path.exists()
            }
            newest = max(heads, key=lambda path: heads[path][-1])
            data = (
                newest.with_name(f"{term}.jsonl").read_bytes()[:size]
                for term, size in heads[newest]
            )
            events = map(json.loads, b"".join(data).splitlines())
            return [event for event in events if type in (None, event["type"])]
        return self.events(type)

    def agent_folders(self):
        return [each for each in self.lab.agent_folders() if each.name.startswith(self._launch)]

    def wait_for_supervisor(self, other_than=None):
        """Wait until a host supervises the run, and return its name."""

        def host():
            name = self.events("supervisor")[-1].get("on")
            return name != other_than and name

        return wait_until(host, 60, "a supervisor on a host")


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
