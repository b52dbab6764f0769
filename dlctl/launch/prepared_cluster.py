"""What provisioning found out about a run's hosts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dlctl.records.state import RunState
from dlctl.spec.placement.api import place_tasks
from dlctl.spec.placement.tasks import Placement, Resources
from dlctl.spec.run.script import AnyConfig


@dataclass(frozen=True)
class PreparedCluster:
    """A run's settings, with its hosts' resources and addresses.

    It is built from the run's events, so a supervisor that takes the run over gets the same one.
    """

    config: AnyConfig
    resources: dict[str, Resources]
    addresses: dict[str, str]
    """The address at which each host's peers reach it."""
    memory: dict[str, Any]
    """Each task's entry in the memory report."""

    @classmethod
    def from_state(cls, config: AnyConfig, state: RunState) -> PreparedCluster:
        resources = {name: Resources(**host["resources"]) for name, host in state.hosts.items()}
        addresses = {name: host["address"] for name, host in state.hosts.items()}
        return cls(config, resources, addresses, state.memory)

    def placement(self, hosts: Collection[str] | None = None) -> Placement:
        """Place the tasks on all hosts, or on only these. A task's device is the same in both."""
        full = place_tasks(self.config, self.resources)
        return full if hosts is None else full.restricted_to(hosts)
