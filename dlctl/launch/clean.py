"""Removes what ended runs left on a cluster's hosts."""

from __future__ import annotations

import contextlib

from dlctl.agent.frames import Message
from dlctl.errors import DlctlError
from dlctl.hosts.host import Host, agent_name
from dlctl.hosts.outfit import Outfit
from dlctl.launch.fleet import Fleet
from dlctl.launch.interrupts import Interrupts
from dlctl.launch.standing import standing_of
from dlctl.records.folder import RunFolder
from dlctl.spec.cluster import ClusterConfig
from dlctl.transport.dialer import Dialer


def clean(cluster: ClusterConfig, dialer: Dialer) -> tuple[dict[str, Message], list[DlctlError]]:
    """What was removed on each host, and the errors of those that could not be reached."""
    states = [standing_of(folder, None) for folder in RunFolder.all()]
    ended = [launch for state in states for launch in state.ended_launches]
    needed = (s for s in states if s.status in ("running", "waiting") or s.has_unfetched_outputs)
    going = [launch for state in needed for launch in state.launches]

    def clean_host(host: Host) -> Message:
        fleet.connect(host)
        host.connection.call("dismiss", agents=[agent_name(each, host.name) for each in ended])
        return host.connection.call("clean", spared=[agent_name(each, host.name) for each in going])

    with Interrupts() as interrupts:
        fleet = Fleet(cluster.host_settings(), Outfit(), dialer, interrupts)
        with contextlib.closing(fleet):
            return fleet.attempt(clean_host)
