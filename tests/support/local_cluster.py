"""This module runs many short trainings on one agent, with real tasks and one import of torch."""

import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.environment.requirements import (
    TRAINING_MODULES,
    TRAINING_VARIABLES,
    HostRequirements,
)
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.provision import Provisioner
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.supervisor.driver import Driver
from dlctl.protocol.paths import PERSISTENT_DIRS
from dlctl.records.bottlenecks import recorded_settings
from dlctl.records.event_writer import EventWriter
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.load.run_file import load_run_file
from tests.support import PROJECT
from tests.support.command import events_of


@dataclass
class FinishedRun:
    """This is a finished run: its error if it failed, its state and its folder."""

    error: DlctlError | None
    state: RunState
    folder: RunFolder

    @property
    def weights(self):
        assert self.error is None, f"{self.error}\n{self.error.traceback}"
        return load_file(self.folder.model)

    @property
    def metrics(self):
        assert self.error is None, f"{self.error}\n{self.error.traceback}"
        return self.state.metrics

    def events(self, type):
        return events_of(self.folder.path, type)

    def starts(self):
        """Return the step that each generation started from."""
        return [event["start"]["step"] for event in self.events("plan")]

    def seen(self):
        """Return the numbered examples that each worker trained on, in order."""
        workers = [task for task in self.state.tasks.values() if task.role == "worker"]
        return [self.notes(task.rank)["seen"] for task in workers]

    def notes(self, rank):
        """Return what the project's recording hook wrote on that worker."""
        assert self.error is None, f"{self.error}\n{self.error.traceback}"
        return json.loads((self.folder.outputs / f"diary-{rank}.json").read_text())


class LocalCluster:
    """This is an agent on each host, whose fork server is shared by many runs.

    The default host is this machine. Any others must be SSH hosts on loopback.
    """

    def __init__(self, folder, hosts=("localhost",), preload=()):
        self._folder, self._runs = folder, 0
        self._fleet = Fleet(
            dict.fromkeys(hosts, HostSettings()),
            HostRequirements(TRAINING_VARIABLES, preload_modules=[*TRAINING_MODULES, *preload]),
            Connector(),
            Interrupts(),
        )
        self.hosts = self._fleet.hosts
        self._inputs = RunInputs(PROJECT, folder / "no outputs", None, None)
        self._generation = -1

    def __enter__(self):
        Provisioner(self._fleet, self._inputs.code_manifest).provision()
        return self

    def __exit__(self, *exception):
        self._fleet.close()

    @property
    def next_folder(self):
        """The folder of the next run, unless that resumes an earlier one."""
        return RunFolder(self._folder / str(self._runs))

    def train(self, workers, overrides=None, *, resume=None, **other_jobs):
        """Train support/project/run.yaml with these overrides, or resume an earlier run.

        Each job gets this many tasks on each host. No checkpoint falls due by the clock unless
        the overrides ask for that, as the steps at which workers commit would depend on the load.
        """
        counts = {"worker": workers, **other_jobs}
        jobs = {job: [f"{host}*{n}" for host in self.hosts] for job, n in counts.items()}
        overrides = {"cluster": {"jobs": jobs}} | (overrides or {})
        if "every" not in overrides.get("checkpoint", {}):
            overrides.setdefault("checkpoint.every", "1h")
        config = load_run_file(PROJECT / "run.yaml", overrides=overrides).config
        path, self._runs = self._folder / str(self._runs), self._runs + 1
        folder = resume.folder if resume else RunFolder.claim(path, config.name)
        folder.write_run_file(config.to_yaml())
        writer, error = EventWriter(folder), None
        settings = recorded_settings(config)
        run = {"name": config.name, "launch": "test", "project": "", "settings": settings}
        writer.write({"type": "run", **run})
        for name, host in self.hosts.items():
            writer.write({"type": "clock", "host": name, "offset": host.clock_offset()})
        writer.state.generation = self._generation  # the agent refuses an earlier one
        resources = {name: host.resources for name, host in self.hosts.items()}
        cluster = PreparedCluster(config, resources, dict.fromkeys(self.hosts, "127.0.0.1"), {})
        driver = Driver(cluster, self._inputs, self._fleet, writer, Interrupts())
        driver.start()
        try:
            driver.run()
            writer.write({"type": "end", "status": "succeeded", "error": None})
        except DlctlError as failure:
            error = failure
        finally:
            self._generation = writer.state.generation
            writer.close()
            folder.stop_request.unlink(missing_ok=True)
            for host, name in itertools.product(self.hosts.values(), PERSISTENT_DIRS):
                shutil.rmtree(Path(host.facts["folder"], name), ignore_errors=True)
        return FinishedRun(error, writer.state, folder)
