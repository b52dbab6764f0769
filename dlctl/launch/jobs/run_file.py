"""The job that a run file describes, whose tasks run dlctl's own training loop."""

from __future__ import annotations

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.addresses import reserve_ports
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.failover.journal import Journal
from dlctl.launch.jobs.base import Job, dlctl_variables, generation_member
from dlctl.launch.jobs.checkpoint_sync import CheckpointSync
from dlctl.launch.jobs.fetch_results import fetch_hook_outputs, fetch_model
from dlctl.launch.jobs.host_checkpoint_sync import HostCheckpointSync
from dlctl.launch.jobs.resume_checkpoint import prepare_resume_checkpoint
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.memory.accounting import pooling_if_roomy
from dlctl.protocol import rpc
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.events import Event, GenerationMember
from dlctl.protocol.task_specs import ClusterDump, TrainingTaskSpec
from dlctl.records.event_writer import EventWriter
from dlctl.spec.cluster.address import Address
from dlctl.spec.parse.yaml_io import dump_yaml
from dlctl.spec.placement.resources import gpu_indexes
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.config import RunConfig

_ENTRY_POINT = "dlctl.training.entry:train"
_CLOCK_SYNC_SECONDS = 60


class RunFileJob(Job):
    """Starts each generation with fresh ports, a fresh store and the newest usable checkpoint."""

    def __init__(
        self,
        config: RunConfig,
        cluster: PreparedCluster,
        fleet: Fleet,
        writer: EventWriter,
        journal: Journal | None,
    ) -> None:
        super().__init__(cluster, fleet, writer, journal)
        self._config, self._last_clock_sync = config, 0.0
        self._memory = cluster.memory
        if config.pretrained:
            self._memory = {task: pooling_if_roomy(each) for task, each in cluster.memory.items()}
        self._task_config = expand_tasks(config, cluster.resources).to_yaml()
        settings = config.checkpoint.model_copy(update={"best": config.best})
        sync = HostCheckpointSync if writer.host else CheckpointSync
        self._checkpoints = sync(fleet, writer.folder, writer.state, settings)
        if config.example is None and writer.state.example:  # it came while a host supervised
            self._save_example()

    def start_generation(
        self, generation: int, host_names: Sequence[str], not_after: CheckpointId | None
    ) -> None:
        fleet, placement = self._fleet, self._cluster.placement(host_names)
        hosts, tasks_on = [fleet.hosts[name] for name in host_names], placement.by_host()
        reserved = fleet.for_each(
            lambda host: self._prepare_host(host, tasks_on[host.name], generation), hosts
        )
        addresses = {task: at for on_host in reserved.values() for task, at in on_host.items()}
        resume = None
        if generation:
            index = self._checkpoints.list_checkpoints(hosts)
            replicas = self._config.sharding.replicas(placement.worker_hosts)
            resume = prepare_resume_checkpoint(
                index, not_after, placement, replicas, fleet, self._writer
            )
        members = self._members(placement, addresses)
        self._record_generation(generation, members, resume["name"] if resume else None)

        cluster, key_prefix = _cluster_dump(placement, addresses), secrets.token_hex(16)
        best, world_size = self._checkpoints.best_score, len(placement.workers)

        def start_tasks(host: Host) -> None:
            for task in tasks_on[host.name]:
                name = task.name
                assert task.threads is not None, "only a host that was not probed has no count"
                spec: TrainingTaskSpec = {
                    "task": str(name),
                    "generation": generation,
                    "config": self._task_config,
                    "members": members,
                    "server_def": {
                        "cluster": cluster,
                        "job_name": name.job,
                        "task_index": name.index,
                    },
                    "key_prefix": key_prefix,
                    "device": task.local_device,
                    "threads": task.threads,
                    "memory": self._memory.get(str(name)),
                    "origin": resume,
                    "best": best,
                }
                variables = _rank_variables(task, world_size) | dlctl_variables(task, generation)
                gpus = gpu_indexes(task.visible_gpus) or None
                host.start_task(str(name), generation, _ENTRY_POINT, spec, variables, gpus)

        fleet.for_each(start_tasks, hosts)

    def fetch_results(self) -> None:
        self._writer.write({"type": "phase", "phase": "fetching the model"})
        first, *_ = self._writer.state.tasks.values()
        host = self._fleet.hosts[first.host]
        self._retry_while_link_down(host, lambda: fetch_model(host, self._writer.folder))

    def fetch_artifacts(self) -> set[str]:
        self._writer.write({"type": "phase", "phase": "fetching the last checkpoint"})
        safe_to_delete = self._checkpoints.fetch_final()
        if not self._config.hooks:
            return safe_to_delete
        failures = fetch_hook_outputs(self._cluster.placement(), self._fleet, self._writer.folder)
        for host, reason in failures.items():
            self._record_unfetched(host, reason)
        return safe_to_delete - failures.keys()

    def on_event(self, event: Event) -> None:
        if event["type"] == "example":
            self._save_example()
        elif event["type"] == "saved":
            self._checkpoints.wake()
        elif event["type"] == "plan" and self._writer.state.phase == "training":
            self.set_training(True)

    def on_tick(self, now: float) -> None:
        is_due = now - self._last_clock_sync > _CLOCK_SYNC_SECONDS
        if self._config.stats and is_due and not self._writer.host:
            self._last_clock_sync = now
            run_in_thread(self._record_clock_offsets)

    def set_training(self, is_training: bool) -> None:
        self._checkpoints.allow_pruning(is_training)

    def close(self) -> None:
        self._checkpoints.close()

    def _save_example(self) -> None:
        resolved = self._config.to_data() | {"example": self._writer.state.example}
        self._writer.folder.write_run_file(dump_yaml(resolved))

    def _prepare_host(
        self, host: Host, tasks: Sequence[PlacedTask], generation: int
    ) -> dict[str, Address]:
        """Kill the host's old tasks, and reserve a port for each of its new ones."""
        host.client.call(rpc.KillTasks(up_to=generation - 1))
        host.wait_for_forkserver()
        ports = {str(task.name): task.port for task in tasks}
        return reserve_ports(host, self._cluster.addresses[host.name], ports)

    def _members(
        self, placement: Placement, addresses: Mapping[str, Address]
    ) -> list[GenerationMember]:
        host_settings, members = run_hosts(self._config), []
        for task in placement.tasks:
            member = generation_member(task, addresses[str(task.name)])
            memory = self._memory.get(str(task.name))
            member["weight"] = host_settings[task.host].weight or 1
            member["predicted_bytes"] = memory.get("required_bytes") if memory else None
            members.append(member)
        return members

    def _record_clock_offsets(self) -> None:
        """Measure the offsets again, so that the trace stays aligned as clocks drift."""
        for host in self._fleet.reachable():
            with contextlib.suppress(HostError):
                offset = host.clock_offset()
                self._fleet.inbox.put({"type": "clock", "host": host.name, "offset": offset})


def _cluster_dump(placement: Placement, addresses: Mapping[str, Address]) -> ClusterDump:
    jobs: dict[str, dict[int, str]] = defaultdict(dict)
    for task in placement.tasks:
        jobs[task.name.job][task.name.index] = str(addresses[str(task.name)])
    return {"jobs": jobs}


def _rank_variables(task: PlacedTask, world_size: int) -> dict[str, str]:
    if task.role != "worker":
        return {}
    values = {"RANK": task.rank, "LOCAL_RANK": task.local_rank, "WORLD_SIZE": world_size}
    return {name: str(value) for name, value in values.items()}
