"""The server in a ps task, which takes workers' requests and carries out the sequencer's plan."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dlctl.data.sampler import add_spans
from dlctl.distributed.p2p import P2PChannel
from dlctl.model.packing import pack, unpack
from dlctl.model.step_stats import StepStats
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.progress import Progress
from dlctl.training.runtime.timeline import Timeline
from dlctl.training.strategies.parameter_server.messages import (
    INSTRUCTION_CHANNEL,
    WORKER_CHANNEL,
    Instruction,
    OpenChannel,
    Reply,
    Request,
    WorkerMessage,
)
from dlctl.training.strategies.parameter_server.sequencer import Sequencer
from dlctl.training.strategies.parameter_server.shard import Shard


class ParameterServer:
    """Serves one shard of the model. The first ps task leads, and the others follow it.

    `clip_norm` applies only in sync mode, where the workers' mean gradient is clipped.
    """

    def __init__(
        self,
        shard: Shard,
        name: TaskName,
        ps_tasks: Sequence[TaskName],
        workers: Sequence[TaskName],
        open_channel: OpenChannel,
        settings: StrategySettings,
        clip_norm: float | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.shard = shard
        self.progress = Progress()
        self.updating: Callable[[], AbstractContextManager[Any]] = nullcontext
        """The leader holds this context around each batch of instructions."""
        self.peers: list[P2PChannel] = []
        """The leader's channels to its followers, or a follower's one channel to the leader."""
        self._name, self._ps_tasks, self._open_channel = name, ps_tasks, open_channel
        self._is_leader = name == ps_tasks[0]
        self._settings = settings
        self._clip_norm = None if settings.is_async else clip_norm
        self._timeline = timeline or Timeline()
        self._inbox: queue.SimpleQueue[tuple[int, WorkerMessage | Exception]] = queue.SimpleQueue()
        self._sessions = [_WorkerSession(n, each, self._inbox) for n, each in enumerate(workers)]
        self._last_loss: float | None = None

    def run(self) -> None:
        """Serve until every worker has left."""
        leader, *followers = self._ps_tasks
        for follower in followers if self._is_leader else [self._name]:
            self.peers.append(self._open_channel(leader, follower, INSTRUCTION_CHANNEL))
        for session in self._sessions:
            session.start(lambda worker: self._open_channel(self._name, worker, WORKER_CHANNEL))
        if self._is_leader:
            self._lead()
        else:
            self._follow()
        for session in self._sessions:
            session.join()

    def after_instruction(self, instruction: Instruction, message: WorkerMessage) -> None:
        """Let a subclass act on an instruction. `message` is that of its first worker."""

    def run_on_all_shards(self, instruction: Instruction) -> None:
        """Have every ps task carry out an instruction that involves no worker, and wait for all."""
        self._send_to_peers([[list(instruction)], False])
        self.after_instruction(instruction, {})
        for peer in self.peers:
            peer.receive()

    def _lead(self) -> None:
        sequencer = Sequencer(len(self._sessions), self._settings, self.progress.step)
        while not sequencer.is_finished:
            session = self._receive_request()
            if session.error:
                raise session.error
            request = Request(session.index, *session.message["request"])
            if instructions := sequencer.on_request(request):
                with self.updating():
                    self._send_to_peers([list(map(list, instructions)), sequencer.is_finished])
                    self._carry_out(instructions)

    def _follow(self) -> None:
        is_finished = False
        while not is_finished:
            self._timeline.enter("waiting")
            instructions, is_finished = unpack(self.peers[0].receive())
            self._carry_out([Instruction(*fields) for fields in instructions])

    def _receive_request(self) -> _WorkerSession:
        """Wait for any worker's next message or error, and store it in that worker's session."""
        self._timeline.enter("waiting")
        index, received = self._inbox.get()
        session = self._sessions[index]
        if isinstance(received, Exception):
            session.error = received
        else:
            session.message = received
        return session

    def _carry_out(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            sessions = [self._sessions[worker] for worker in instruction.workers]
            while not all(session.message or session.error for session in sessions):
                self._receive_request()
            if error := next((each.error for each in sessions if not each.message), None):
                # The leader will learn of the lost worker too, and may still call for a save.
                if instruction.action == "reply":
                    continue
                raise error
            message: WorkerMessage = sessions[0].message if sessions else {}
            if "names" in message:
                self.shard.check_names(message.pop("names"), sessions[0].worker)
            self._timeline.enter("communication" if instruction.action == "reply" else "compute")
            if instruction.action == "apply":
                self._apply([session.message for session in sessions])
            elif instruction.action == "reply":
                self._reply(sessions[0], instruction)
            elif instruction.action == "replace":
                self.shard.replace(message.pop("tensors"), sessions[0].worker)
            self.after_instruction(instruction, message)
            if not sessions:  # The leader is waiting in `run_on_all_shards`.
                self._send_to_peers(None)

    def _apply(self, pushes: Sequence[WorkerMessage]) -> None:
        """Make one update from these workers' gradients."""
        all_stats = [StepStats(*push["stats"]) for push in pushes]
        self.shard.combine_gradients(pushes, all_stats)
        scale = 1.0
        if self._clip_norm:
            norm = math.sqrt(self._sum_over_shards(self.shard.squared_gradient_norm()))
            scale = min(1.0, self._clip_norm / (norm + 1e-6))
        self.shard.optimizer_step(pushes, all_stats, scale)
        total, progress = StepStats(), self.progress
        for push, stats in zip(pushes, all_stats, strict=True):
            total.add(stats)
            progress.position = max(progress.position, push["position"])
            progress.updated |= push["has_gradients"]
            add_spans(progress.consumed, push["spans"])
            del push["gradients"], push["buffers"]
        progress.advance(total)
        self._last_loss = total.loss

    def _sum_over_shards(self, local: float) -> float:
        if not self._is_leader:
            self._send_to_peers(local)
            return unpack(self.peers[0].receive())
        total = local + sum(unpack(peer.receive()) for peer in self.peers)
        self._send_to_peers(total)
        return total

    def _reply(self, session: _WorkerSession, instruction: Instruction) -> None:
        progress = self.progress
        reply: Reply = {
            "tensors": self.shard.changed_since(session.version),
            "instruction": list(instruction),
            "progress": (
                progress.step,
                progress.examples,
                progress.weight,
                progress.weighted_loss,
                progress.position,
                progress.updated,
            ),
            "consumed": progress.consumed if session.message["request"][0] == "barrier" else None,
            "loss": self._last_loss,
            "held_seconds": time.monotonic() - session.message["received_at"],
        }
        session.version = self.shard.version
        session.send_reply(pack(reply))

    def _send_to_peers(self, value: Any) -> None:
        for peer in self.peers:
            peer.send(pack(value))


class _WorkerSession:
    """The channel to one worker. It has its own thread, so a slow link delays no other worker."""

    def __init__(
        self,
        index: int,
        worker: TaskName,
        inbox: queue.SimpleQueue[tuple[int, WorkerMessage | Exception]],
    ) -> None:
        self.index, self.worker = index, worker
        self.message: WorkerMessage = {}
        """The worker's open request, or empty if it has none."""
        self.error: Exception | None = None
        """Why the channel was lost."""
        self.version = 0
        """The version of the shard that the worker has."""
        self._inbox = inbox
        self._replies: queue.SimpleQueue[Tensor] = queue.SimpleQueue()

    def start(self, open_channel: Callable[[TaskName], P2PChannel]) -> None:
        self._thread = threading.Thread(target=self._serve, args=(open_channel,), daemon=True)
        self._thread.start()

    def send_reply(self, reply: Tensor) -> None:
        self.message = {}
        self._replies.put(reply)

    def join(self) -> None:
        self._thread.join()

    def _serve(self, open_channel: Callable[[TaskName], P2PChannel]) -> None:
        try:
            channel, kind = open_channel(self.worker), None
            while kind != "leave":
                message: WorkerMessage = unpack(channel.receive())
                message["received_at"] = time.monotonic()
                kind = message["request"][0]
                self._inbox.put((self.index, message))
                del message
                channel.send(self._replies.get())
            channel.receive()  # The worker confirms its last reply, which closing could lose.
        except Exception as error:
            self._inbox.put((self.index, error))
