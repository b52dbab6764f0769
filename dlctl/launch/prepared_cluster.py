"""Where a run takes place: what preflight found, in a form that any later supervisor can read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.state_machine import Supervisor
from dlctl.records.state import RunState
from dlctl.spec.placement.api import place_tasks, resolve_min_workers
from dlctl.spec.placement.roles import AnyConfig
from dlctl.spec.placement.tasks import Placement, Resources
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import ScriptConfig
from dlctl.spec.run.strategy import StrategySettings


@dataclass(frozen=True)
class PreparedCluster:
    config: AnyConfig
    resources: dict[str, Resources]
    addresses: dict[str, str]
    """Where its peers reach each host."""
    memory: dict[str, Any]
    """Each task's entry in the memory report."""

    @classmethod
    def from_state(cls, config: AnyConfig, state: RunState) -> PreparedCluster:
        resources = {name: Resources(**host["resources"]) for name, host in state.hosts.items()}
        addresses = {name: host["address"] for name, host in state.hosts.items()}
        return cls(config, resources, addresses, state.memory)

    def placement(self, hosts: Collection[str] | None = None) -> Placement:
        """On all hosts, or on these. Each task keeps the device that it has with all."""
        whole = place_tasks(self.config, self.resources)
        return whole if hosts is None else whole.restricted_to(hosts)

    def make_supervisor(self, state: RunState) -> Supervisor:
        config, is_script = self.config, isinstance(self.config, ScriptConfig)
        # A script's ps tasks serve until they are ended, as TensorFlow's do.
        seats = {
            str(task.name): TaskSlot(task.host, task.role, not (is_script and task.role == "ps"))
            for task in self.placement().tasks
        }
        return Supervisor(
            seats,
            resolve_min_workers(config, self.resources),
            config.recovery,
            config.strategy if isinstance(config, RunConfig) else StrategySettings(),
            last_generation=state.generation,
            detached=state.detached,
        )
