"""The job that a run file describes, whose tasks run dlctl's own training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.fleet import Fleet
from dlctl.launch.failover.journal import Journal
from dlctl.launch.jobs.base import Job
from dlctl.launch.jobs.checkpoint_sync import CheckpointSync
from dlctl.launch.jobs.fetch_results import fetch_hook_outputs, fetch_model
from dlctl.launch.jobs.host_checkpoint_sync import HostCheckpointSync
from dlctl.launch.jobs.resume_checkpoint import prepare_resume_checkpoint
from dlctl.launch.jobs.training_tasks import Generation, prepare_host
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.memory.accounting import pooling_if_roomy
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.events import Event
from dlctl.records.event_writer import EventWriter
from dlctl.spec.parse.yaml_io import dump_yaml
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.placement.task_counts import expand_tasks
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
        at = self._cluster.addresses
        reserved = fleet.for_each(
            lambda host: prepare_host(host, at[host.name], tasks_on[host.name], generation), hosts
        )
        addresses = {task: port for on_host in reserved.values() for task, port in on_host.items()}
        resume = None
        if generation:
            index = self._checkpoints.list_checkpoints(hosts)
            replicas = self._config.sharding.replicas(placement.worker_hosts)
            resume = prepare_resume_checkpoint(
                index, not_after, placement, replicas, fleet, self._writer
            )
        tasks = Generation(
            generation,
            self._task_config,
            placement,
            run_hosts(self._config),
            addresses,
            self._memory,
            resume,
            self._checkpoints.best_score,
        )
        self._record_generation(generation, tasks.members, resume["name"] if resume else None)
        fleet.for_each(lambda host: tasks.start_tasks(host, _ENTRY_POINT), hosts)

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

    def _record_clock_offsets(self) -> None:
        """Measure the offsets again, so that the trace stays aligned as clocks drift."""
        for host in self._fleet.reachable():
            with contextlib.suppress(HostError):
                offset = host.clock_offset()
                self._fleet.inbox.put({"type": "clock", "host": host.name, "offset": offset})
