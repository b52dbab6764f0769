"""Starts the tasks of one generation of a run file, for training or for a trial of `dlctl plan`."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dlctl.hosts.addresses import reserve_ports
from dlctl.hosts.host import Host
from dlctl.launch.jobs.base import dlctl_variables, generation_member
from dlctl.protocol import rpc
from dlctl.protocol.events import GenerationMember
from dlctl.protocol.task_specs import ClusterDump, ResumeSpec, TrainingTaskSpec
from dlctl.spec.cluster.address import Address
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.resources import gpu_indexes
from dlctl.spec.placement.tasks import PlacedTask, Placement


def prepare_host(
    host: Host, address: str, tasks: Sequence[PlacedTask], generation: int
) -> dict[str, Address]:
    """Kill the host's old tasks, and reserve a port for each of its new ones."""
    host.client.call(rpc.KillTasks(up_to=generation - 1))
    host.wait_for_forkserver()
    return reserve_ports(host, address, {str(task.name): task.port for task in tasks})


@dataclass
class Generation:
    """One start of a run file's tasks, with ports and a rendezvous store of its own."""

    number: int
    config: str
    """The resolved run file, as YAML."""
    placement: Placement
    host_settings: Mapping[str, HostSettings]
    addresses: Mapping[str, Address]
    """The port that `prepare_host` has reserved for each task."""
    memory: Mapping[str, Any]
    """Each task's entry in the memory report."""
    resume: ResumeSpec | None = None
    best_score: float | None = None
    _key_prefix: str = field(default_factory=lambda: secrets.token_hex(16))

    @cached_property
    def members(self) -> list[GenerationMember]:
        members = []
        for task in self.placement.tasks:
            member = generation_member(task, self.addresses[str(task.name)])
            memory = self.memory.get(str(task.name))
            member["weight"] = self.host_settings[task.host].weight or 1
            member["predicted_bytes"] = memory.get("required_bytes") if memory else None
            members.append(member)
        return members

    def start_tasks(self, host: Host, entry: str) -> None:
        """Fork the host's tasks. Each calls `entry`, which is `module:function`."""
        for task in self._tasks_on[host.name]:
            name = task.name
            assert task.threads is not None, "only a host that was not probed has no count"
            spec: TrainingTaskSpec = {
                "task": str(name),
                "generation": self.number,
                "config": self.config,
                "members": self.members,
                "server_def": {
                    "cluster": self._cluster,
                    "job_name": name.job,
                    "task_index": name.index,
                },
                "key_prefix": self._key_prefix,
                "device": task.local_device,
                "threads": task.threads,
                "memory": self.memory.get(str(name)),
                "origin": self.resume,
                "best": self.best_score,
            }
            variables = self._rank_variables(task) | dlctl_variables(task, self.number)
            gpus = gpu_indexes(task.visible_gpus) or None
            host.start_task(str(name), self.number, entry, spec, variables, gpus)

    @cached_property
    def _tasks_on(self) -> dict[str, list[PlacedTask]]:
        return self.placement.by_host()

    @cached_property
    def _world_size(self) -> int:
        return len(self.placement.workers)

    @cached_property
    def _cluster(self) -> ClusterDump:
        jobs: dict[str, dict[int, str]] = defaultdict(dict)
        for task in self.placement.tasks:
            jobs[task.name.job][task.name.index] = str(self.addresses[str(task.name)])
        return {"jobs": jobs}

    def _rank_variables(self, task: PlacedTask) -> dict[str, str]:
        if task.role != "worker":
            return {}
        values = {"RANK": task.rank, "LOCAL_RANK": task.local_rank, "WORLD_SIZE": self._world_size}
        return {name: str(value) for name, value in values.items()}
