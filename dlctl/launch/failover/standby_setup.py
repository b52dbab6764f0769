"""Makes a provisioned host able to supervise the run, and to be supervised by another host."""

from __future__ import annotations

import time
from concurrent.futures import Future

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.environment.install import install_for_supervisor
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.manifest import dlctl_manifest
from dlctl.launch.failover.journal import Journal
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.protocol.failover import StandBy

_MIN_SILENCE_SECONDS, _INSTALL_SECONDS = 3, 30


class StandbySetup:
    """Sets up the hosts of one fleet. Any of them may become a standby host later."""

    def __init__(self, cluster: PreparedCluster, fleet: Fleet, journal: Journal) -> None:
        self._cluster, self._fleet, self._journal = cluster, fleet, journal
        self._installs: list[Future[None]] = []
        self._deadline = time.monotonic() + _INSTALL_SECONDS
        self._run_file = cluster.config.to_yaml()

    @property
    def is_done(self) -> bool:
        """Whether the installs have ended, or have taken too long to wait for."""
        return all(each.done() for each in self._installs) or time.monotonic() > self._deadline

    def set_up(self, host: Host) -> None:
        """Open the host's agent to its peers. What it lacks is installed in the background."""
        address = self._cluster.addresses[host.name]
        call = StandBy(
            host=host.name,
            address=address,
            run_file=self._run_file,
            library=dlctl_manifest().digest,
            seconds=max(_MIN_SILENCE_SECONDS, self._cluster.config.recovery.host_timeout / 2),
        )
        self._journal.add_peer(host.name, address, host.client.call(call))
        self._installs.append(run_in_thread(self._install, host))

    def _install(self, host: Host) -> None:
        try:
            install_for_supervisor(host)
        except HostError as error:
            text = f"{error.message}, so it cannot supervise the run while this machine is away"
            if not self._fleet.closed.is_set() and host.is_reachable:
                self._fleet.inbox.put({"type": "warning", "text": f"{text}; {error.hints[0]}"})
