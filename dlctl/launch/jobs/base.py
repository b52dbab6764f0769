"""The interface through which the supervisor starts tasks and fetches what they made."""

from __future__ import annotations

import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from dlctl.errors import HostError, StoppedError
from dlctl.hosts.agent_client import LinkDownError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.failover.journal import Journal
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.commands import TaskCommand
from dlctl.protocol.events import Event, GenerationEvent, GenerationMember
from dlctl.records.event_writer import EventWriter
from dlctl.records.paths import display_path
from dlctl.spec.cluster.address import Address
from dlctl.spec.placement.tasks import PlacedTask

Result = TypeVar("Result")


class Job(ABC):
    """Everything that differs between training from a run file and running a user's script."""

    def __init__(
        self, cluster: PreparedCluster, fleet: Fleet, writer: EventWriter, journal: Journal | None
    ) -> None:
        self._cluster, self._fleet, self._writer, self._journal = cluster, fleet, writer, journal
        self.unfetched_error: HostError | None = None
        """Set if a host of the last generation holds outputs that could not be fetched."""

    @abstractmethod
    def start_generation(
        self, generation: int, host_names: Sequence[str], not_after: CheckpointId | None
    ) -> None:
        """Start the tasks of these hosts, from a checkpoint that is no newer than `not_after`."""

    @abstractmethod
    def fetch_results(self) -> None:
        """Fetch the trained model, or its equivalent, once the tasks have finished."""

    @abstractmethod
    def fetch_artifacts(self) -> set[str]:
        """Fetch all else that is worth keeping, however the run ended.

        Returns the hosts whose files can now be deleted.
        """

    def command_for(self, command: TaskCommand, stop: StoppedError | None) -> TaskCommand:
        """Return what to send the tasks for a command. `stop` is the user's request, if any."""
        return command

    def on_event(self, event: Event) -> None:
        """React to an event that has just been recorded."""

    def on_tick(self, now: float) -> None:
        """Do periodic work. `now` is the supervisor's clock."""

    def set_training(self, is_training: bool) -> None:
        """Take note that a generation is now training, or that it is ending."""

    def close(self) -> None:
        """Stop any background threads. `fetch_artifacts` comes after this."""

    def _record_generation(
        self, generation: int, members: list[GenerationMember], checkpoint: str | None
    ) -> None:
        """Record that a generation is starting, and delete what earlier launches left."""
        writer = self._writer
        event = GenerationEvent(
            type="generation", generation=generation, tasks=members, origin=checkpoint
        )
        if self._journal:  # no other supervisor can start a generation unless it knows of this one
            self._journal.commit_generation(event)
        writer.write(event)
        self._fleet.safe_to_delete = set()
        if earlier := writer.state.local_launches[:-1]:
            for name in {member["host"] for member in members}:
                self._fleet.hosts[name].delete_launches(earlier)
        for member in members:
            writer.log(member["task"], "")  # creates the task's log file

    def _record_unfetched(self, host: str, reason: str) -> None:
        """Warn that outputs stay on a host. The run fails, unless it had already lost that host."""
        writer = self._writer
        if self._journal:  # the link may be down only because the hosts have taken over
            self._journal.confirm()
        problem = f"the outputs on {host} were not fetched, and are kept there: {reason}"
        run = shlex.quote(display_path(writer.folder.path))
        hint = f"once that is fixed, this fetches them: dlctl train --resume {run}"
        writer.write({"type": "unfetched", "host": host})
        writer.write({"type": "warning", "text": f"{problem}; {hint}"})
        if host in writer.state.last_hosts:
            self.unfetched_error = self.unfetched_error or HostError(problem, hint, host=host)

    def _retry_while_link_down(self, host: Host, work: Callable[[], Result]) -> Result:
        """Call `work` until it returns. Each outage may last three times the host timeout."""
        deadline = None
        while True:
            try:
                if not host.is_connected:
                    raise LinkDownError(f"{host.name} cannot be reached", host=host.name)
                deadline = deadline if host.client.error else None
                return work()
            except LinkDownError:
                timeout = 3 * self._cluster.config.recovery.host_timeout
                deadline = deadline or time.monotonic() + timeout
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def generation_member(task: PlacedTask, address: Address) -> GenerationMember:
    """Describe a task as the `generation` event lists it."""
    return {
        "task": str(task.name),
        "host": task.host,
        "role": task.role,
        "rank": task.rank,
        "device": task.device,
        "threads": task.threads,
        "address": str(address),
    }


def dlctl_variables(task: PlacedTask, generation: int) -> dict[str, str]:
    """Return the environment variables that tell any task who it is."""
    return {
        "DLCTL_TASK": str(task.name),
        "DLCTL_HOST": task.host,
        "DLCTL_GENERATION": str(generation),
    }
