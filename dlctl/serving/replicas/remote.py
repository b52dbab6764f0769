"""Replicas that run as tasks of the hosts' agents. This machine can be one of those hosts."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import queue
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import NamedTuple

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet, first_lease
from dlctl.hosts.gpu_claims import claim_on_host, new_claimant
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import upload
from dlctl.launch.supervisor.failure_detector import describe_exit
from dlctl.protocol import rpc
from dlctl.protocol.events import HeartbeatBatch, InboxMessage
from dlctl.protocol.paths import SERVED
from dlctl.protocol.task_specs import ModelSource, ReplicaTaskSpec
from dlctl.serving.generation.replica import EngineReplica
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher
from dlctl.serving.replicas.socket_replica import SocketReplica
from dlctl.serving.settings import InferenceSettings
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.tasks import PlacedTask

logger = logging.getLogger(__name__)

PRELOAD_MODULES = ("torch", "dlctl.serving.worker.entry")
_HOST_SILENCE_SECONDS = 5
_FROZEN_SECONDS = 2
_FORK_SECONDS = 60
_POLL_SECONDS = 0.25


def serving_fleet(
    hosts: Mapping[str, HostSettings],
    requirements: HostRequirements,
    connector: Connector,
    interrupts: Interrupts,
    name: str = "ParallelInference",
) -> Fleet:
    """Return a fleet whose agents exit soon after the server, as they hold nothing to keep."""
    lease = first_lease(patience=60)
    lease["reconnect"], lease["claimant"] = 1, new_claimant("server", name)
    lease["discards_output"] = True  # a server runs for months, and reads the output only once
    fleet = Fleet(hosts, requirements, connector, interrupts, lease=lease)
    fleet.safe_to_delete = set(hosts)
    return fleet


class _ReplicaTask(NamedTuple):
    replica: SocketReplica
    listening: Future[None]
    """Done once the task listens on its socket, or has ended."""


class _UploadedWeights(NamedTuple):
    version: ModelVersion
    folder: str


class RemoteLauncher(ReplicaLauncher):
    """Starts replicas on hosts that have been provisioned, and ends those that stop responding.

    `reprovision` makes a host ready again after it has lost its agent. A GPU claim ends with its
    agent, so a replica whose GPU is among its host's `claims` claims it again before it starts.
    With `tokens_per_request`, each replica runs a generation engine with that much KV cache.
    """

    def __init__(
        self,
        fleet: Fleet,
        reprovision: Callable[[Host], None],
        model_source: ModelSource,
        settings: InferenceSettings,
        on_output: Callable[[str, str], None],
        claims: Mapping[str, Collection[str]],
        tokens_per_request: int = 0,
    ) -> None:
        self._tokens_per_request = tokens_per_request
        self._fleet, self._reprovision, self._claims = fleet, reprovision, claims
        self._model_source, self._settings, self._on_output = model_source, settings, on_output
        self._loop, self._ids = asyncio.get_running_loop(), itertools.count()
        self._tasks: dict[str, _ReplicaTask] = {}
        """The replicas by task name, such as `worker:0#3`. Each start has a new number."""
        self._hosts_without_agent: set[str] = set()
        self._uploads: dict[str, list[_UploadedWeights]] = defaultdict(list)
        self._host_locks = {name: threading.Lock() for name in fleet.hosts}
        for host in fleet.hosts.values():
            host.set_silence_timeout(_HOST_SILENCE_SECONDS)
        threading.Thread(target=self._monitor_hosts, daemon=True).start()

    async def start(self, slot: PlacedTask, version: ModelVersion) -> Replica:
        task, host = f"{slot.name}#{next(self._ids)}", self._fleet.hosts[slot.host]

        def kill_task() -> None:
            del self._tasks[task]
            host.client.call_async(rpc.KillTasks(names=[task]))

        kind = EngineReplica if self._tokens_per_request else SocketReplica
        replica = kind(slot, version.number, self._settings.timeout, kill_task)
        listening: Future[None] = Future()
        self._tasks[task] = _ReplicaTask(replica, listening)
        try:
            connection = run_in_thread(self._start_task, task, slot, version, listening)
            await replica.connect(await asyncio.shield(asyncio.wrap_future(connection)))
        except BaseException:
            replica.close()
            raise
        await replica.wait_until_ready()
        return replica

    def release_version(self, version: ModelVersion) -> None:
        run_in_thread(self._delete_weights, version)

    def _start_task(
        self, task: str, slot: PlacedTask, version: ModelVersion, listening: Future[None]
    ) -> socket.socket:
        """Fork the replica's task, and return a connection to it."""
        host = self._fleet.hosts[slot.host]
        with self._host_locks[host.name]:
            if host.name in self._hosts_without_agent:
                logger.info("%s: provisioning the host again", host.name)
                self._uploads[host.name].clear()
                self._reprovision(host)
                self._hosts_without_agent.discard(host.name)
            folder = self._upload_weights(host, version)
        if slot.device in self._claims.get(host.name, ()):
            claim_on_host(host, [slot.device], skips_queue=True)
        spec = ReplicaTaskSpec(
            model_source=self._model_source,
            files={name: f"{folder}/{name}" for name in version.weights.files},
            weights_source=version.weights.source,
            socket=f"replica-{task.rpartition('#')[2]}.sock",
            device=slot.device,
            threads=slot.threads or 1,
            batch_limit=self._settings.batch_limit,
            engine=self._settings.engine,
            tokens_per_request=self._tokens_per_request,
        )
        variables = {"DLCTL_TASK": str(slot.name), "DLCTL_HOST": host.name}
        host.wait_for_forkserver()
        module = "engine_entry" if self._tokens_per_request else "entry"
        host.start_task(task, 0, f"dlctl.serving.worker.{module}:serve", spec, variables)
        if not wait([listening], _FORK_SECONDS).done:
            raise HostError(f"{host.name}: no replica in {_FORK_SECONDS} s", host=host.name)
        return host.connect_to_task(spec["socket"])

    def _upload_weights(self, host: Host, version: ModelVersion) -> str:
        """Upload this version's files unless the host has them, and return their folder."""
        for uploaded in self._uploads[host.name]:
            if uploaded.version is version:
                return uploaded.folder
        folder = f"{SERVED}/{next(self._ids)}"
        logger.debug("%s: uploading the weights of version %d", host.name, version.number)
        try:
            for name in version.weights.files:
                upload(host.client, f"{folder}/{name}", version.weights.chunks(name))
        except HostError:
            host.client.call_async(rpc.RemoveFolder(folder=folder))
            raise
        self._uploads[host.name].append(_UploadedWeights(version, folder))
        return folder

    def _delete_weights(self, version: ModelVersion) -> None:
        for name, host in self._fleet.hosts.items():
            with self._host_locks[name]:
                for uploaded in [each for each in self._uploads[name] if each.version is version]:
                    self._uploads[name].remove(uploaded)
                    host.client.call_async(rpc.RemoveFolder(folder=uploaded.folder))
        version.weights.close()

    def _monitor_hosts(self) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            while not self._fleet.closed.is_set():
                with contextlib.suppress(queue.Empty):
                    self._handle(self._fleet.inbox.get(timeout=_POLL_SECONDS))
                for task, (replica, _) in list(self._tasks.items()):
                    host = self._fleet.hosts[replica.slot.host]
                    if host.name not in self._hosts_without_agent and (error := host.client.error):
                        self._close_replica(task, f"is cut off ({error.message})")

    def _handle(self, message: InboxMessage | HostError) -> None:
        if isinstance(message, HostError):
            self._hosts_without_agent.add(message.host or "")
            for task, (replica, _) in list(self._tasks.items()):
                if replica.slot.host == message.host:
                    self._close_replica(task, "has lost its agent")
        elif message["type"] == "output":
            self._on_output(message["task"].partition("#")[0], message["text"])
        elif message["type"] == "pulses":
            self._check_heartbeats(message)
        elif message["type"] == "exit":
            self._close_replica(message["task"], describe_exit(message))
        elif message["type"] == "listening":
            self._stop_waiting_for(message["task"])

    def _check_heartbeats(self, batch: HeartbeatBatch) -> None:
        for heartbeat in batch["pulses"]:
            task = heartbeat["task"]
            if "#" not in task:  # a remote call, and not a replica
                continue
            if task not in self._tasks:  # the replica was closed while its host was cut off
                self._fleet.hosts[batch["host"]].client.call_async(rpc.KillTasks(names=[task]))
            elif heartbeat["frozen"] > _FROZEN_SECONDS:
                self._close_replica(task, "is frozen")

    def _close_replica(self, task: str, reason: str) -> None:
        if known := self._tasks.get(task):
            self._stop_waiting_for(task)
            self._loop.call_soon_threadsafe(known.replica.close, reason)

    def _stop_waiting_for(self, task: str) -> None:
        if (known := self._tasks.get(task)) and not known.listening.done():
            known.listening.set_result(None)
