"""A task's place in its run: all that its job is given."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from dlctl.distributed import Server
from dlctl.distributed.p2p import P2PChannel
from dlctl.protocol.task_context import TaskContext
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.cluster.config import ServerDef
from dlctl.spec.placement.roles import Role
from dlctl.spec.run.config import RunConfig
from dlctl.training.checkpoints.emergency import EmergencySaver
from dlctl.training.checkpoints.replication import CheckpointReplicator
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.cuda_streams import CudaStreams
from dlctl.training.runtime.heartbeat import Heartbeat
from dlctl.training.runtime.reporter import Reporter

PEER_TIMEOUT = timedelta(days=30)
"""How long a task waits for another. It is the supervisor that names one that hangs."""


@dataclass(frozen=True)
class Member:
    name: TaskName
    host: str
    role: Role
    weight: float

    @classmethod
    def from_json(cls, member: dict[str, Any]) -> Member:
        name = TaskName.parse(member["task"])
        return cls(name, member["host"], member["role"], member["weight"])

    def __str__(self) -> str:
        return f"{self.name} on {self.host}"


class TaskRuntime:
    """Making one starts what watches over the task. `take_up` then joins its peers."""

    def __init__(self, link: TaskContext) -> None:
        order = self._order = link.spec
        self.config = RunConfig.from_yaml(order["config"])
        self.folder, self.generation = link.folder, order["generation"]
        self.device = torch.device(order["device"])
        self.best_so_far: float | None = order["best"]
        self.members = list(map(Member.from_json, order["members"]))
        [own] = [member for member in self.members if str(member.name) == order["task"]]
        self.name, self.role, self.host = own.name, own.role, own.host
        self.colleagues = self.with_role(own.role)
        """The tasks of its own role, which are torch.distributed's default group."""
        self.rank, self.size = self.colleagues.index(own), len(self.colleagues)
        self.weights = [member.weight for member in self.colleagues]
        speaks = own.role == "worker" and self.rank == 0
        self.reporter = Reporter(link, self.device, speaks_for_all=speaks, stats=self.config.stats)
        self.streams = CudaStreams(self.device)
        self.pulse = Heartbeat(link, self.reporter, order["task"], own.role, self._may_wait_on_nccl)
        self.vault = CheckpointStorage(link, own.host)
        self.rescue = EmergencySaver(link, self.vault, self.reporter, self.streams)
        self._listener = link.listener

    def take_up(self) -> None:
        order = self._order
        self.streams.start()
        self.server = Server(
            ServerDef.model_validate(order["server_def"]),
            devices=[order["device"]],
            listener=self._listener,
            key_prefix=order["key_prefix"],
        )
        self.server.init_process_group(
            *(colleague.name.job for colleague in self.colleagues),
            backend="cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo",
            patience=PEER_TIMEOUT,
        )
        self.replicas = CheckpointReplicator(self)
        self.origin = ResumePoint(self, order["origin"]) if order["origin"] else None

    def finish(self) -> None:
        self.reporter.timeline.begin("end")
        self.vault.wait()
        with self.pulse.waiting():
            self.replicas.finish()
        self.reporter.finished()
        # The server goes with the process: destroying a gloo group can deadlock in torch 2.6.
        self.rescue.let_go()

    def _may_wait_on_nccl(self) -> bool:
        return self.size > 1 and self.streams.is_busy()

    def with_role(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def line(self, first: TaskName, second: TaskName, purpose: str) -> P2PChannel:
        seconds = PEER_TIMEOUT.total_seconds()
        return self.server.line(first, second, purpose, timeout=seconds, patience=PEER_TIMEOUT)
