"""`dlctl clean`: removes what ended runs have left on a cluster's hosts."""

from __future__ import annotations

import logging

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.host import Host
from dlctl.hosts.provision import connected_fleet
from dlctl.launch.detached.status import run_status
from dlctl.protocol import rpc
from dlctl.records.folder import RunFolder
from dlctl.spec.cluster.config import ClusterConfig

logger = logging.getLogger(__name__)


class HostCleaned(rpc.CleanResult):
    """One host in the output of `dlctl clean --json`."""

    warm: int
    """The number of processes that `--keep-warm` had left, and that were ended."""


def clean(
    cluster: ClusterConfig, connector: Connector
) -> tuple[dict[str, HostCleaned], list[DlctlError]]:
    """Return what was removed on each host, and an error for each host that was not cleaned."""
    states = [run_status(folder, None) for folder in RunFolder.all()]
    ended = [launch_id for state in states for launch_id in state.ended_launches]
    still_needed = [
        launch_id
        for state in states
        if state.status in ("running", "waiting") or state.has_unfetched_outputs
        for launch_id in state.launches
    ]
    abandoned = [state.launches[-1] for state in states if state.standbys and not state.has_ended]

    def clean_host(host: Host) -> HostCleaned:
        host.client.call(rpc.StopAgents(agents=host.agent_names(ended)))
        spared, unfetched = host.agent_names(still_needed), host.agent_names(abandoned)
        warm = host.client.call(rpc.EndWarmParents())
        cleaned = host.client.call(rpc.CleanHost(spared=spared, unfetched=unfetched))
        result: HostCleaned = {**cleaned, "warm": warm}
        logger.info("%s: cleaned: %s", host.name, result)
        return result

    with connected_fleet(cluster, connector, clean_host) as (_, results, errors):
        return results, errors
