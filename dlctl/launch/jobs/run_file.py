"""A run file's run: each generation has fresh ports and a fresh store, and loads a checkpoint."""

from __future__ import annotations

import contextlib
import secrets
from collections import defaultdict

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.launch.jobs.base import Job, member_of, own_variables
from dlctl.launch.jobs.checkpoint_sync import CheckpointSync
from dlctl.launch.jobs.fetch_results import fetch_model, fetch_outputs
from dlctl.launch.jobs.resume_checkpoint import prepare_resume_checkpoint
from dlctl.launch.preflight import reserve_ports
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.supervisor.commands import StartGeneration
from dlctl.protocol.frames import JsonObject
from dlctl.records.event_writer import EventWriter
from dlctl.spec.cluster.address import Address
from dlctl.spec.parse.yaml_io import dump_yaml
from dlctl.spec.placement.resources import gpu_indexes
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.run.config import RunConfig

_CLOCK_SECONDS = 60


class RunFileJob(Job):
    def __init__(
        self, config: RunConfig, site: PreparedCluster, fleet: Fleet, recorder: EventWriter
    ) -> None:
        super().__init__(site, fleet, recorder)
        self._config, self._clocks_read = config, 0.0
        self._task_config = expand_tasks(config, site.resources).to_yaml()
        settings = config.checkpoint.model_copy(update={"best": config.best})
        self._archive = CheckpointSync(
            fleet, recorder.folder, recorder.state, settings, fleet.inbox.put
        )

    def start(self, command: StartGeneration) -> None:
        site, fleet, number = self._site, self._fleet, command.number
        placement, hosts = site.placement(command.hosts), [fleet.hosts[h] for h in command.hosts]
        own_tasks, settings = placement.by_host(), run_hosts(self._config)

        def make_room(host: Host) -> dict[str, Address]:
            host.client.call("kill_tasks", up_to=number - 1)
            host.wait_for_forkserver()
            ports = {str(task.name): task.port for task in own_tasks[host.name]}
            return reserve_ports(host, site.addresses[host.name], ports)

        addresses = {
            k: v for own in fleet.for_each(make_room, hosts).values() for k, v in own.items()
        }
        origin = None
        if number:
            catalog = self._archive.catalog(hosts)
            origin = prepare_resume_checkpoint(
                catalog, command.not_after, placement, fleet, self._recorder
            )
        jobs: dict[str, dict[int, str]] = defaultdict(dict)
        members = []
        for task in placement.tasks:
            name, weight = str(task.name), settings[task.host].weight or 1
            jobs[task.name.job][task.name.index] = str(addresses[name])
            predicted = site.memory.get(name, {}).get("required_bytes")
            members.append(
                member_of(task, addresses[name]) | {"weight": weight, "predicted_bytes": predicted}
            )
        self._begin(number, members, origin["name"] if origin else None)
        common = {
            "config": self._task_config,
            "generation": number,
            "members": members,
            "origin": origin,
            "best": self._archive.best,
            "key_prefix": secrets.token_hex(16),
        }
        workers = len(placement.workers)

        def start_tasks(host: Host) -> None:
            for task in own_tasks[host.name]:
                ranks = {"RANK": task.rank, "LOCAL_RANK": task.local_rank, "WORLD_SIZE": workers}
                variables = {k: str(value) for k, value in ranks.items() if task.role == "worker"}
                variables |= own_variables(task, number)
                order = common | self._own_order(task, jobs)
                entry = "dlctl.training.entry:train"
                gpus = gpu_indexes(task.visible_gpus) or None
                host.start_task(str(task.name), number, entry, order, variables, gpus)

        fleet.for_each(start_tasks, hosts)

    def collect(self) -> None:
        self._recorder.record("phase", phase="fetching the model")
        first, *_ = self._recorder.state.tasks.values()
        host = self._fleet.hosts[first.host]
        self._patiently(host, lambda: fetch_model(host, self._recorder.folder))

    def bring_home(self) -> set[str]:
        self._recorder.record("phase", phase="fetching the last checkpoint")
        emptied = self._archive.fetch_last()
        if not self._config.hooks:
            return emptied
        failures = fetch_outputs(self._site.placement(), self._fleet, self._recorder.folder)
        for host, reason in failures.items():
            self._keep_unfetched(host, reason)
        return emptied - failures.keys()

    def note(self, news: JsonObject) -> None:
        if news["type"] == "example":
            resolved = self._config.to_data() | {"example": news["example"]}
            self._recorder.folder.write_run_file(dump_yaml(resolved))
        elif news["type"] == "saved":
            self._archive.nudge()
        elif news["type"] == "plan" and self._recorder.state.phase == "training":
            self.settle(True)

    def settle(self, is_settled: bool) -> None:
        self._archive.hold(not is_settled)

    def tick(self, now: float) -> None:
        if self._config.stats and now - self._clocks_read > _CLOCK_SECONDS:
            self._clocks_read = now
            run_in_thread(self._read_clocks)

    def close(self) -> None:
        self._archive.close()

    def _own_order(self, task: PlacedTask, jobs: dict[str, dict[int, str]]) -> JsonObject:
        place = {"job_name": task.name.job, "task_index": task.name.index}
        return {
            "task": str(task.name),
            "server_def": {"cluster": {"jobs": jobs}, **place},
            "device": task.local_device,
            "threads": task.threads,
            "memory": self._site.memory.get(str(task.name)),
        }

    def _read_clocks(self) -> None:
        for host in self._fleet.reachable():
            with contextlib.suppress(HostError):
                offset = host.clock_offset()
                self._fleet.inbox.put({"type": "clock", "host": host.name, "offset": offset})
