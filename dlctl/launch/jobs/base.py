"""What the driver needs of either kind of run."""

from __future__ import annotations

import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from dlctl.errors import HostError
from dlctl.hosts.agent_client import LinkDownError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.supervisor.commands import StartGeneration
from dlctl.protocol.frames import JsonObject
from dlctl.records.event_writer import EventWriter
from dlctl.records.paths import display_path
from dlctl.spec.cluster.address import Address
from dlctl.spec.placement.tasks import PlacedTask

Result = TypeVar("Result")


class Job(ABC):
    def __init__(self, site: PreparedCluster, fleet: Fleet, recorder: EventWriter) -> None:
        self._site, self._fleet, self._recorder = site, fleet, recorder
        self.unfetched: HostError | None = None
        """This is set if a host of the last generation holds outputs that could not be fetched."""

    @abstractmethod
    def start(self, command: StartGeneration) -> None: ...

    @abstractmethod
    def collect(self) -> None:
        """Fetch what the run was for, once its tasks have finished."""

    @abstractmethod
    def bring_home(self) -> set[str]:
        """However it ended. Returns the hosts that have nothing more that is worth keeping."""

    def note(self, news: JsonObject) -> None:
        """After it is recorded."""

    def settle(self, is_settled: bool) -> None:
        """Whether a generation is under way."""

    def tick(self, now: float) -> None: ...

    def close(self) -> None: ...

    def _begin(self, number: int, members: list[JsonObject], origin: str | None) -> None:
        recorder = self._recorder
        recorder.record("generation", generation=number, tasks=members, origin=origin)
        self._fleet.safe_to_delete = set()
        if earlier := recorder.state.local_launches[:-1]:
            for name in {member["host"] for member in members}:
                self._fleet.hosts[name].delete_launches(earlier)
        for member in members:
            recorder.log(member["task"], "")

    def _keep_unfetched(self, host: str, reason: str) -> None:
        """Say that a host's outputs stay there. That fails a run, unless it had lost the host."""
        recorder = self._recorder
        problem = f"the outputs on {host} were not fetched, and are kept there: {reason}"
        run = shlex.quote(display_path(recorder.folder.path))
        hint = f"once that is mended, this fetches them: dlctl train --resume {run}"
        recorder.record("unfetched", host=host)
        recorder.record("warning", text=f"{problem}; {hint}")
        if host in recorder.state.last_hosts:
            self.unfetched = self.unfetched or HostError(problem, hint, host=host)

    def _patiently(self, host: Host, work: Callable[[], Result]) -> Result:
        """A link that goes down gets some time to come back."""
        deadline = None
        while True:
            try:
                if not host.is_connected:
                    raise LinkDownError(f"{host.name} cannot be reached", host=host.name)
                deadline = deadline if host.client.error else None
                return work()
            except LinkDownError:
                patience = 3 * self._site.config.recovery.host_timeout
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def member_of(task: PlacedTask, address: Address) -> JsonObject:
    """A task as the generation's event lists it."""
    facts = {"role": task.role, "rank": task.rank, "device": task.device, "threads": task.threads}
    return {"task": str(task.name), "host": task.host, **facts, "address": str(address)}


def own_variables(task: PlacedTask, generation: int) -> dict[str, str]:
    names = {"TASK": task.name, "HOST": task.host, "GENERATION": generation}
    return {f"DLCTL_{name}": str(value) for name, value in names.items()}
