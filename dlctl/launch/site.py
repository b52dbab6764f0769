"""Where a run takes place: what preflight found, in a form that any later supervisor can read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dlctl.launch.supervision.roster import Seat
from dlctl.launch.supervision.supervisor import Supervisor
from dlctl.records.state import RunState
from dlctl.spec.kinds import fewest_of, place_any
from dlctl.spec.placement import Placement, Resources
from dlctl.spec.roles import AnyConfig
from dlctl.spec.run import RunConfig
from dlctl.spec.script import ScriptConfig
from dlctl.spec.strategy import StrategySettings


@dataclass(frozen=True)
class Site:
    config: AnyConfig
    resources: dict[str, Resources]
    addresses: dict[str, str]
    """Where its peers reach each host."""
    memory: dict[str, Any]
    """Each task's entry in the memory report."""

    @classmethod
    def recorded(cls, config: AnyConfig, state: RunState) -> Site:
        resources = {name: Resources(**host["resources"]) for name, host in state.hosts.items()}
        addresses = {name: host["address"] for name, host in state.hosts.items()}
        return cls(config, resources, addresses, state.memory)

    def placement(self, hosts: Collection[str] | None = None) -> Placement:
        """On all hosts, or on these. Each task keeps the device that it has with all."""
        whole = place_any(self.config, self.resources)
        return whole if hosts is None else whole.within(hosts)

    def supervisor(self, state: RunState) -> Supervisor:
        config, is_script = self.config, isinstance(self.config, ScriptConfig)
        # A script's ps tasks serve until they are ended, as TensorFlow's do.
        seats = {
            str(task.name): Seat(task.host, task.role, not (is_script and task.role == "ps"))
            for task in self.placement().tasks
        }
        return Supervisor(
            seats,
            fewest_of(config, self.resources),
            config.recovery,
            config.strategy if isinstance(config, RunConfig) else StrategySettings(),
            last_generation=state.generation,
            detached=state.detached,
        )
