"""What a supervisor on a host does differently: it has no run folder, and no SSH."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError
from dlctl.hosts.agent_client import ReplacedError
from dlctl.launch.supervisor import commands
from dlctl.launch.supervisor.driver import Driver
from dlctl.protocol.events import Event
from dlctl.protocol.task_context import DETACHED_TIMEOUT_SECONDS
from dlctl.records.event_writer import EventWriter
from dlctl.records.folder import RunFolder
from dlctl.spec.run.recovery import RecoverySettings
from dlctl.spec.units import format_duration

_RECONNECT_SECONDS = 1


class HostEventWriter(EventWriter):
    """Continues from the journal's events, and records all new ones there, with the tasks' output.

    `folder` is only scratch space, in which a script's outputs are merged at a restart.
    """

    def __init__(self, folder: RunFolder, host: str, earlier: Iterable[Event]) -> None:
        super().__init__(folder)
        self.host = host
        for event in earlier:
            self.state.apply(event)
            self.history.add(event)

    def now(self) -> float:
        return time.monotonic() + self.state.clock_offsets[self.host or ""]

    def log(self, task: str, text: str) -> None:
        """Do nothing, as the launcher makes the logs from the events."""

    def _store(self, event: Event) -> None:
        self.state.apply(event)
        if self.on_record:
            self.on_record([event])


class HostDriver(Driver):
    """Restarts, shrinks and grows the run as the launcher would, but fetches no results."""

    _grace_seconds = 1.0  # the other hosts are near, and have just been connected to
    _has_given_up = False
    """Whether a fault has ended the run. After any other error, the launcher may do better."""

    def supervise(self) -> None:
        """Supervise until the run ends, and then end the agents. Return if the quorum is lost."""
        error: DlctlError | None = None
        self.take_over()
        try:
            if not self.run(until=self._lacks_quorum):
                return
        except ReplacedError:
            return
        except DlctlError as failure:
            error = failure
        if error and not self._has_given_up:
            text = f"the hosts saved the run, and left it to the launcher: {error.message}"
            self._writer.write({"type": "warning", "text": text})
        elif not self._writer.state.finished:
            self._writer.write({"type": "finished", "error": error.to_record() if error else None})
        assert self._journal
        self._journal.commit()
        # This host's agent goes last, as it takes this process with it.
        self._fleet.close(last=self._writer.host)

    def _lacks_quorum(self) -> bool:
        assert self._journal
        return not self._journal.has_quorum([host.name for host in self._fleet.reachable()])

    def _recovery_settings(self) -> RecoverySettings:
        """Return the run's settings, with a longer `return_timeout`.

        A lost host is waited for as long as the launcher is, which could set it up again.
        """
        settings, is_detached = self._cluster.config.recovery, self._fleet.lease["detached"]
        seconds = DETACHED_TIMEOUT_SECONDS if is_detached else settings.launcher_seconds
        return settings.model_copy(update={"return_timeout": max(seconds, settings.return_timeout)})

    def _stop_request(self) -> StoppedError | None:
        if self._writer.state.restart_reason == "stopping":
            return StoppedError("it was being stopped")
        limit, since = (
            self._cluster.config.recovery.launcher_timeout,
            self._writer.state.on_hosts_at,
        )
        if limit == "auto" or self._fleet.lease["detached"] or self._writer.now() < since + limit:
            return None
        return StoppedError(f"it was away for {format_duration(limit)} (recovery.launcher_timeout)")

    def _provision(self, name: str) -> None:
        text = f"the run's processes on {name} are gone, and only the launcher's SSH can start them"
        self._writer.write({"type": "warning", "text": text})
        run_in_thread(self._reconnect, name, dict(self._writer.state.offsets.get(name, {})))

    def _reconnect(self, name: str, offsets: dict[str, int]) -> None:
        """Keep trying to reach a host's agent.

        The agent may only have seemed gone, as a firewall can refuse a connection too.
        """
        while not self._fleet.closed.wait(_RECONNECT_SECONDS):
            with contextlib.suppress(HostError):
                self._fleet.connect(self._fleet.hosts[name], create=False, offsets=offsets)
                return self._fleet.inbox.put({"type": "equipped", "host": name})
        return None

    def _report_fault(self, command: commands.ReportFault) -> None:
        super()._report_fault(command)
        self._has_given_up |= not command.continues

    def _fetch_results(self) -> None:
        self._commands += self._supervisor.on_results_fetched(None, self._now)

    def _end(self, error: DlctlError | None) -> None:
        self._record_last_events()
