"""Removes what ended runs left on a cluster's hosts."""

from __future__ import annotations

import contextlib

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host, agent_name
from dlctl.launch.detached.status import run_status
from dlctl.protocol.frames import JsonObject
from dlctl.records.folder import RunFolder
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig


def clean(
    cluster: ClusterConfig, dialer: Connector
) -> tuple[dict[str, JsonObject], list[DlctlError]]:
    """What was removed on each host, and the errors of those that could not be reached."""
    states = [run_status(folder, None) for folder in RunFolder.all()]
    ended = [launch for state in states for launch in state.ended_launches]
    needed = (s for s in states if s.status in ("running", "waiting") or s.has_unfetched_outputs)
    going = [launch for state in needed for launch in state.launches]

    def clean_host(host: Host) -> JsonObject:
        fleet.connect(host)
        host.client.call("dismiss", agents=[agent_name(each, host.name) for each in ended])
        return host.client.call("clean", spared=[agent_name(each, host.name) for each in going])

    with Interrupts() as interrupts:
        fleet = Fleet(cluster.host_settings(), HostRequirements(), dialer, interrupts)
        with contextlib.closing(fleet):
            return fleet.try_each(clean_host)
