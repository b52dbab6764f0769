"""Replicas that the hosts' agents fork, as they do a run's tasks. This machine is one such host."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import queue
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import upload
from dlctl.launch.supervisor.failure_detector import describe_exit
from dlctl.protocol.frames import JsonObject
from dlctl.protocol.paths import SERVED
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher
from dlctl.serving.replicas.socket_replica import SocketReplica
from dlctl.serving.settings import InferenceSettings
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.tasks import PlacedTask

PRELOAD_MODULES = ("torch", "dlctl.serving.worker.entry")
_SILENT_SECONDS, _FROZEN_SECONDS, _FORK_SECONDS = 5, 2, 60
_LOOK_SECONDS = 0.25


def serving_fleet(
    hosts: Mapping[str, HostSettings],
    outfit: HostRequirements,
    dialer: Connector,
    interrupts: Interrupts,
) -> Fleet:
    """Its agents hold nothing worth waiting for, so they end soon after the front."""
    # A server runs for months, and no one reads its replicas' output a second time.
    fleet = Fleet(hosts, outfit, dialer, interrupts, patience=60, reconnect=1, discards_output=True)
    fleet.safe_to_delete = set(hosts)
    return fleet


class RemoteLauncher(ReplicaLauncher):
    """Starts replicas on hosts that are ready.

    `equip` makes a host ready again once it has lost its agent. The GPUs that `claims` lists for
    it are then claimed again, as a claim ends with its agent.
    """

    def __init__(
        self,
        fleet: Fleet,
        equip: Callable[[Host], None],
        recipe: JsonObject,
        settings: InferenceSettings,
        on_output: Callable[[str, str], None],
        claims: Mapping[str, Collection[str]],
    ) -> None:
        self._claims = claims
        self._fleet, self._equip, self._recipe = fleet, equip, recipe
        self._settings, self._on_output = settings, on_output
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._replicas: dict[str, tuple[SocketReplica, Future[None]]] = {}
        """By task, each with the news that it listens."""
        self._gone: set[str] = set()
        self._sent: dict[str, list[tuple[ModelVersion, str]]] = defaultdict(list)
        self._turns = {name: threading.Lock() for name in fleet.hosts}
        for host in fleet.hosts.values():
            host.set_silence_timeout(_SILENT_SECONDS)
        threading.Thread(target=self._listen, daemon=True).start()

    async def start(self, seat: PlacedTask, version: ModelVersion) -> Replica:
        task, host = f"{seat.name}#{next(self._numbers)}", self._fleet.hosts[seat.host]

        def end() -> None:
            del self._replicas[task]
            host.client.call_async("kill_tasks", names=[task])

        replica = SocketReplica(seat, version.number, self._settings.timeout, end)
        listening: Future[None] = Future()
        self._replicas[task] = replica, listening
        try:
            forking = run_in_thread(self._fork, task, seat, version, listening)
            await replica.connect(await asyncio.shield(asyncio.wrap_future(forking)))
        except BaseException:
            replica.close()
            raise
        await replica.wait_until_ready()
        return replica

    def release_version(self, version: ModelVersion) -> None:
        run_in_thread(self._forget, version)

    def _forget(self, version: ModelVersion) -> None:
        for name, host in self._fleet.hosts.items():
            with self._turns[name]:
                for sent in [each for each in self._sent[name] if each[0] is version]:
                    self._sent[name].remove(sent)
                    host.client.call_async("discard", folder=sent[1])
        version.weights.close()

    def _fork(
        self, task: str, seat: PlacedTask, version: ModelVersion, listening: Future[None]
    ) -> socket.socket:
        host = self._fleet.hosts[seat.host]
        with self._turns[host.name]:
            folder = self._supply(host, version)
        if seat.device in self._claims.get(host.name, ()):
            host.claim_gpus([seat.device])
        order = {
            "recipe": self._recipe,
            "files": {name: f"{folder}/{name}" for name in version.weights.files},
            "origin": version.weights.source,
            "socket": f"replica-{task.rpartition('#')[2]}.sock",
            "device": seat.device,
            "threads": seat.threads,
            "batch_limit": self._settings.batch_limit,
        }
        variables = {"DLCTL_TASK": str(seat.name), "DLCTL_HOST": host.name}
        host.wait_for_forkserver()
        host.start_task(task, 0, "dlctl.serving.worker.entry:serve", order, variables)
        if not wait([listening], _FORK_SECONDS).done:
            raise HostError(f"{host.name}: no replica in {_FORK_SECONDS} s", host=host.name)
        return host.connect_to_task(str(order["socket"]))

    def _supply(self, host: Host, version: ModelVersion) -> str:
        """Returns the folder that has this version's files."""
        if host.name in self._gone:
            self._sent[host.name].clear()
            self._equip(host)
            self._gone.discard(host.name)
        if sent := next((folder for v, folder in self._sent[host.name] if v is version), None):
            return sent
        folder = f"{SERVED}/{next(self._numbers)}"
        try:
            for name in version.weights.files:
                upload(host.client, f"{folder}/{name}", version.weights.chunks(name))
        except HostError:
            host.client.call_async("discard", folder=folder)
            raise
        self._sent[host.name].append((version, folder))
        return folder

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not self._fleet.closed.is_set():
                with contextlib.suppress(queue.Empty):
                    self._take(self._fleet.inbox.get(timeout=_LOOK_SECONDS))
                for task, (replica, _) in list(self._replicas.items()):
                    host = self._fleet.hosts[replica.slot.host]
                    if host.name not in self._gone and (trouble := host.client.error):
                        self._end(task, f"is cut off ({trouble.message})")

    def _take(self, news: JsonObject | HostError) -> None:
        if isinstance(news, HostError):
            self._gone.add(news.host or "")
            for task, (replica, _) in list(self._replicas.items()):
                if replica.slot.host == news.host:
                    self._end(task, "has lost its agent")
        elif news["type"] == "output":
            self._on_output(news["task"].partition("#")[0], news["text"])
        elif news["type"] == "pulses":
            for pulse in (each for each in news["pulses"] if "#" in each["task"]):
                if pulse["task"] not in self._replicas:  # it was given up while it was cut off
                    connection = self._fleet.hosts[news["host"]].client
                    connection.call_async("kill_tasks", names=[pulse["task"]])
                elif pulse["frozen"] > _FROZEN_SECONDS:
                    self._end(pulse["task"], "is frozen")
        elif news["type"] == "exit":
            self._end(news["task"], describe_exit(news))
        elif news["type"] == "listening":
            self._settle(news["task"])

    def _end(self, task: str, how: str) -> None:
        if known := self._replicas.get(task):
            self._settle(task)
            self._loop.call_soon_threadsafe(known[0].close, how)

    def _settle(self, task: str) -> None:
        if (known := self._replicas.get(task)) and not known[1].done():
            known[1].set_result(None)
