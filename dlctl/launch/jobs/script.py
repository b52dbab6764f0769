"""The job that runs a user's script, as torchrun would."""

from __future__ import annotations

import queue
import secrets
import signal
from collections.abc import Mapping, Sequence

from dlctl.errors import StoppedError
from dlctl.hosts.addresses import reserve_ports
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.failover.journal import Journal
from dlctl.launch.jobs.base import Job, dlctl_variables, generation_member
from dlctl.launch.jobs.output_copies import start_copying
from dlctl.launch.jobs.script_outputs import ScriptOutputs
from dlctl.launch.jobs.tensorboard_metrics import TensorBoardMetrics
from dlctl.launch.jobs.torchrun_env import TorchrunEnv
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.protocol import rpc
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.commands import TaskCommand
from dlctl.protocol.task_events import MetricsEvent
from dlctl.protocol.task_specs import ScriptTaskSpec
from dlctl.records.event_writer import EventWriter
from dlctl.spec.cluster.address import Address
from dlctl.spec.placement.resources import gpu_indexes
from dlctl.spec.placement.script import visible_gpus_for_script
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.run.script import ScriptConfig

_ENTRY_POINT = "dlctl.agent.scripts.wrapper:run_script"
_STORE_PORT = "the store"
"""The name under which MASTER_PORT is reserved. It appears in error messages."""


class ScriptJob(Job):
    """Starts the script anew on every task in each generation. The script saves its own state."""

    def __init__(
        self,
        config: ScriptConfig,
        cluster: PreparedCluster,
        fleet: Fleet,
        writer: EventWriter,
        journal: Journal | None,
    ) -> None:
        super().__init__(cluster, fleet, writer, journal)
        self._config = config
        self._outputs = ScriptOutputs(config.script.outputs, fleet, writer)
        self._tensorboard = TensorBoardMetrics(
            config.script.outputs, writer.folder, writer.state.tensorboard_offsets
        )
        self._tensorboard_events: queue.SimpleQueue[MetricsEvent] = queue.SimpleQueue()

    def start_generation(
        self, generation: int, host_names: Sequence[str], not_after: CheckpointId | None
    ) -> None:
        fleet, placement = self._fleet, self._cluster.placement(host_names)
        tasks_on = placement.by_host()
        hosts = [fleet.hosts[name] for name in tasks_on]
        reserved = fleet.for_each(
            lambda host: self._prepare_host(host, tasks_on[host.name], generation), hosts
        )
        addresses = {name: at for on_host in reserved.values() for name, at in on_host.items()}
        if self._config.script.is_program and self._config.recovery.hang_timeout != "auto":
            text = "with --no-python, hangs are seen only in a Python that is started with `exec`"
            self._writer.write({"type": "warning", "text": text})
        self._outputs.prepare_hosts(hosts, generation)
        if (paths := self._config.script.outputs) and hosts[1:]:
            start_copying(fleet, hosts, self._cluster.addresses, paths)

        servers = {task.name: addresses[_server_port(task)] for task in placement.tasks}
        members = [generation_member(task, servers[task.name]) for task in placement.tasks]
        self._record_generation(generation, members, None)
        env = TorchrunEnv(
            placement,
            servers,
            store=addresses[_STORE_PORT],
            run_id=self._writer.state.launches[0],
            restarts=self._writer.state.starts - 1,
            max_restarts=self._config.recovery.max_restarts,
        )
        # The hosts form a ring, in which the first task of each host probes that of the next.
        wrappers = [addresses[str(tasks[0].name)] for tasks in tasks_on.values()]
        next_in_ring = dict(zip(tasks_on, [*wrappers[1:], wrappers[0]], strict=True))
        token = secrets.token_hex(8)

        def start_tasks(host: Host) -> None:
            tasks, neighbour = tasks_on[host.name], next_in_ring[host.name]
            assert neighbour.port is not None
            host.client.call(rpc.ReleasePorts(tasks=[_STORE_PORT, *map(_server_port, tasks)]))
            gpus = visible_gpus_for_script(host.settings, self._cluster.resources[host.name])
            for task in tasks:
                probes = task is tasks[0] and len(hosts) > 1
                spec: ScriptTaskSpec = {
                    "command": self._config.script.command,
                    "is_program": self._config.script.is_program,
                    "task": str(task.name),
                    "watch": self._config.script.watch,
                    "first_step": self._writer.state.step,
                    "reports_progress": task.rank == 0,
                    "name": self._config.script.title,
                    "role": task.role,
                    "address": self._cluster.addresses[host.name],
                    "gpus": None if gpus is None else gpu_indexes(gpus),
                    "defaults": env.defaults_for(task),
                    "neighbour": (neighbour.host, neighbour.port) if probes else None,
                    "token": token,
                }
                variables = env.variables_for(task) | dlctl_variables(task, generation)
                host.start_task(str(task.name), generation, _ENTRY_POINT, spec, variables)

        fleet.for_each(start_tasks, hosts)
        self.set_training(True)

    def command_for(self, command: TaskCommand, stop: StoppedError | None) -> TaskCommand:
        """As under torchrun, Ctrl-C reaches the script as SIGINT."""
        is_ctrl_c = stop is not None and stop.signal_number == signal.SIGINT
        return "interrupt" if command == "halt" and is_ctrl_c else command

    def set_training(self, is_training: bool) -> None:
        if is_training and not self._writer.host:  # the launcher reads the files when it is back
            self._tensorboard.follow(self._outputs.last_hosts[0], self._tensorboard_events.put)
        else:
            self._tensorboard.stop()

    def on_tick(self, now: float) -> None:
        self._record_tensorboard_events()

    def close(self) -> None:
        self._tensorboard.stop()

    def fetch_results(self) -> None:
        self._writer.write({"type": "phase", "phase": "fetching outputs"})
        first = self._outputs.last_hosts[0]
        self._retry_while_link_down(first, lambda: self._outputs.fetch_from(first))

    def fetch_artifacts(self) -> set[str]:
        safe_to_delete = self._outputs.fetch_final(self._record_unfetched)
        for event in self._tensorboard.read_fetched():
            self._tensorboard_events.put(event)
        self._record_tensorboard_events()
        return safe_to_delete

    def _record_tensorboard_events(self) -> None:
        """Record them as rank 0's. Only the main thread may write events."""
        state = self._writer.state
        for _ in range(self._tensorboard_events.qsize()):
            event, (name, task) = self._tensorboard_events.get(), next(iter(state.tasks.items()))
            event["task"], event["host"], event["generation"] = name, task.host, state.generation
            self._writer.write(event)

    def _prepare_host(
        self, host: Host, tasks: Sequence[PlacedTask], generation: int
    ) -> Mapping[str, Address]:
        """Kill the host's old tasks, and reserve the ports for its new ones.

        Each task gets one port for the script's server and one for the wrapper. The host of rank 0
        also gets the port for torch.distributed's store.
        """
        host.client.call(rpc.KillTasks(up_to=generation - 1))
        host.wait_for_forkserver()
        host.client.call(rpc.ReleasePorts(tasks=[str(task.name) for task in tasks]))
        ports = {_server_port(task): task.port for task in tasks}
        ports |= {str(task.name): None for task in tasks}
        if tasks[0].rank == 0:
            ports[_STORE_PORT] = None
        return reserve_ports(host, self._cluster.addresses[host.name], ports)


def _server_port(task: PlacedTask) -> str:
    """Return the name under which the port in the task's TF_CONFIG is reserved."""
    return f"{task.name}'s server"
