"""A task's identity in its run, and its connections to the other tasks."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

import torch

from dlctl.distributed.p2p import P2PChannel
from dlctl.distributed.server import Server
from dlctl.protocol.events import GenerationMember
from dlctl.protocol.keyed_socket import derive_key
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_events import Role
from dlctl.protocol.task_specs import TrainingTaskSpec
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.cluster.config import ServerDef
from dlctl.spec.run.config import RunConfig
from dlctl.training.runtime.cuda_streams import CudaStreams
from dlctl.training.runtime.heartbeat import Heartbeat
from dlctl.training.runtime.reporter import Reporter

PEER_TIMEOUT = timedelta(days=30)
"""A task waits for another task practically forever, because the supervisor detects hangs."""


@dataclass(frozen=True)
class Member:
    """One task of the current generation."""

    name: TaskName
    host: str
    role: Role
    weight: float
    """The task's relative share of the data under `data.partition: weighted`."""

    @classmethod
    def from_json(cls, member: GenerationMember) -> Member:
        name = TaskName.parse(member["task"])
        return cls(name, member["host"], member["role"], member["weight"])

    def __str__(self) -> str:
        return f"{self.name} on {self.host}"


class TaskRuntime:
    """The settings, rank, device and peers of this task.

    Creating one starts the heartbeat thread. `connect` then joins the task to its peers.
    """

    def __init__(self, context: TaskContext[TrainingTaskSpec]) -> None:
        self.context, spec = context, context.spec
        self.config = RunConfig.from_yaml(spec["config"])
        self.folder, self.generation = context.folder, spec["generation"]
        self.device = torch.device(spec["device"])
        self.members = [Member.from_json(member) for member in spec["members"]]
        [this_task] = [member for member in self.members if str(member.name) == spec["task"]]
        self.name, self.role, self.host = this_task.name, this_task.role, this_task.host
        self.peers = self.with_role(self.role)
        """The tasks of this role, including this one. They form the default process group."""
        self.rank, self.world_size = self.peers.index(this_task), len(self.peers)
        is_first_worker = self.role == "worker" and self.rank == 0
        self.reporter = Reporter(
            context, self.device, reports_for_run=is_first_worker, keep_spans=self.config.stats
        )
        self.timeline = self.reporter.timeline
        self.streams = CudaStreams(self.device)
        self.heartbeat = Heartbeat(
            context, self.reporter, spec["task"], self.role, self._may_be_waiting_on_nccl
        )

    def connect(self) -> None:
        """Start this task's server, and form the default process group with its peers."""
        spec = self.context.spec
        self.streams.start()
        self._server = Server(
            ServerDef.model_validate(spec["server_def"]),
            devices=[spec["device"]],
            listener=self.context.listener,
            key_prefix=spec["key_prefix"],
            key=derive_key(self.context.key, spec["key_prefix"]),
        )
        self._server.init_process_group(
            *(peer.name.job for peer in self.peers),
            backend="cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo",
            patience=PEER_TIMEOUT,
        )

    def with_role(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def open_channel(self, first: TaskName, second: TaskName, purpose: str) -> P2PChannel:
        """Open a point-to-point channel. Both tasks must call this with the same arguments."""
        seconds = PEER_TIMEOUT.total_seconds()
        return self._server.line(first, second, purpose, timeout=seconds, patience=PEER_TIMEOUT)

    def _may_be_waiting_on_nccl(self) -> bool:
        return self.world_size > 1 and self.streams.is_busy()
