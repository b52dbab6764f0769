"""A script's run: each generation starts it anew on every task, as torchrun would."""

from __future__ import annotations

import secrets
from collections.abc import Mapping

from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.jobs.base import Job, member_of, own_variables
from dlctl.launch.jobs.script_outputs import ScriptOutputs
from dlctl.launch.jobs.torchrun_env import TorchrunEnv
from dlctl.launch.preflight import reserve_ports
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.supervisor.commands import StartGeneration
from dlctl.protocol.frames import JsonObject
from dlctl.records.event_writer import EventWriter
from dlctl.spec.cluster.address import Address
from dlctl.spec.placement.resources import gpu_indexes
from dlctl.spec.placement.script import visible_gpus_for_script
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.script import ScriptConfig

_STORE = "the store"


class ScriptJob(Job):
    def __init__(
        self, config: ScriptConfig, site: PreparedCluster, fleet: Fleet, recorder: EventWriter
    ) -> None:
        super().__init__(site, fleet, recorder)
        self._config = config
        self._outputs = ScriptOutputs(config.script.outputs, fleet, recorder)

    def start(self, command: StartGeneration) -> None:
        fleet, number, state = self._fleet, command.number, self._recorder.state
        placement = self._site.placement(command.hosts)
        own_tasks = placement.by_host()
        hosts = [fleet.hosts[name] for name in own_tasks]
        reserved = fleet.for_each(lambda host: self._make_room(host, placement, number), hosts)
        addresses = {name: address for own in reserved.values() for name, address in own.items()}
        self._outputs.lay_out(hosts, number)

        servers = {task.name: addresses[_server_of(task)] for task in placement.tasks}
        members = [member_of(task, servers[task.name]) for task in placement.tasks]
        self._begin(number, members, None)
        variables = TorchrunEnv(
            placement,
            servers,
            store=addresses[_STORE],
            run_id=state.launches[0],
            restarts=number,
            max_restarts=self._config.recovery.max_restarts,
        )
        token, beacons = (
            secrets.token_hex(8),
            [addresses[str(t[0].name)] for t in own_tasks.values()],
        )
        neighbours = dict(zip(own_tasks, [*beacons[1:], beacons[0]], strict=True))

        def start_tasks(host: Host) -> None:
            own, neighbour = own_tasks[host.name], neighbours[host.name]
            host.client.call("release_ports", tasks=[_STORE, *map(_server_of, own)])
            for task in own:
                order = self._order_for(task, host) | {"token": token}
                knocks = task is own[0] and len(hosts) > 1
                order["neighbour"] = [neighbour.host, neighbour.port] if knocks else None
                order["defaults"] = variables.defaults_of(task)
                given = variables.of(task) | own_variables(task, number)
                host.start_task(
                    str(task.name),
                    number,
                    "dlctl.agent.tasks.script_wrapper:run_script",
                    order,
                    given,
                )

        fleet.for_each(start_tasks, hosts)

    def collect(self) -> None:
        self._recorder.record("phase", phase="fetching outputs")
        first = self._outputs.writers[0]
        self._patiently(first, lambda: self._outputs.fetch_from(first))

    def bring_home(self) -> set[str]:
        return self._outputs.bring_home(self._keep_unfetched)

    def _make_room(self, host: Host, placement: Placement, number: int) -> Mapping[str, Address]:
        """A port for each task's server and for its minder, and on rank 0's host the store's."""
        own = [task for task in placement.tasks if task.host == host.name]
        host.client.call("kill_tasks", up_to=number - 1)
        host.wait_for_forkserver()
        host.client.call("release_ports", tasks=[str(task.name) for task in own])
        ports = {_server_of(task): task.port for task in own}
        ports |= {str(task.name): None for task in own}
        ports |= {_STORE: None} if own[0].rank == 0 else {}
        return reserve_ports(host, self._site.addresses[host.name], ports)

    def _order_for(self, task: PlacedTask, host: Host) -> JsonObject:
        gpus = visible_gpus_for_script(host.settings, self._site.resources[host.name])
        return {
            "command": self._config.script.command,
            "name": self._config.script.title,
            "role": task.role,
            "address": self._site.addresses[host.name],
            "gpus": None if gpus is None else gpu_indexes(gpus),
        }


def _server_of(task: PlacedTask) -> str:
    return f"{task.name}'s server"
