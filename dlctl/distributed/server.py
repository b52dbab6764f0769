"""This module has `dlctl.Server`: a task's key-value store, through which process groups form."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from dlctl import torch_compat
from dlctl.agent import network
from dlctl.agent.socket_interface import interface_defaults
from dlctl.distributed.addresses import listen_host, task_address
from dlctl.distributed.keyed_store import KeyedStore, KeyedStoreServer
from dlctl.distributed.p2p import P2PChannel
from dlctl.distributed.process_groups import (
    destroy_group,
    make_gloo_backend,
    make_group,
    non_preempting_threads,
)
from dlctl.errors import DlctlError, HostError, LostPeerError, SpecError
from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig, ServerDef

JOIN_SECONDS = 120.0
_CONNECT_SECONDS = 5
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Server:
    """This is an in-process server for one task of a cluster.

    It runs a store on the task's address only. That is a TCPStore, which admits anyone, unless
    all tasks give the same secret `key`. `listener` is a socket that is already listening. Only
    servers with the same `key_prefix` form groups together.
    """

    def __init__(
        self,
        server_def: ServerDef,
        *,
        start: bool = True,
        devices: Sequence[str] | None = None,
        listener: socket.socket | None = None,
        key_prefix: str = "dlctl",
        key: str | None = None,
    ) -> None:
        if not isinstance(server_def, ServerDef):
            hint = "make one with cluster.server_def(job, task)"
            raise SpecError(f"a Server needs a ServerDef, not {type(server_def).__name__}", hint)
        self.server_def = server_def
        self._devices = devices
        self._listener = listener
        self._key_prefix, self._key = key_prefix, key
        self._port = server_def.address.port if server_def.port is None else server_def.port
        self._host = self._bound_host = task_address(server_def.cluster, server_def.task).host
        self._store: dist.TCPStore | KeyedStoreServer | None = None
        self._keyed_clients: list[KeyedStore] = []
        self._groups: dict[tuple[TaskName, ...], dist.ProcessGroup] = {}
        self._channel_counts: Counter[str] = Counter()
        self._default: dist.ProcessGroup | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._stopped.set()
        if start:
            self.start()

    @classmethod
    def local(cls, *, start: bool = True) -> Server:
        """Make the server of a one-task cluster, on a free loopback port."""
        return cls(ClusterConfig(jobs={"worker": {0: "127.0.0.1"}}).server_def(), start=start)

    @classmethod
    def from_env(cls, *, start: bool = True) -> Server:
        """Make the server of the task that the environment variable TF_CONFIG describes."""
        if not os.environ.get("TF_CONFIG"):
            hint = "set it to the cluster and this task, or use Server(cluster.server_def(...))"
            raise SpecError("TF_CONFIG is not set", hint)
        return cls(ServerDef.from_tf_config(os.environ["TF_CONFIG"]), start=start)

    @property
    def target(self) -> str:
        """This is `tcp://host:port`, where a TCPStore client can connect if there is no key."""
        if not self._port:
            raise DlctlError(f"{self.server_def.task} has no port until it starts", "call start()")
        return f"tcp://{Address(self._host, self._port)}"

    @property
    def devices(self) -> list[torch.device]:
        """These are this task's devices. A host's devices go to its tasks in turn."""
        if self._devices is not None:
            return [torch.device(name) for name in self._devices]
        cluster, here = self.server_def.cluster, self.server_def.address
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        offered = cluster.settings_for(here).devices or gpus
        sharing = [task for task, address in cluster.tasks().items() if address.host == here.host]
        assigned = offered[sharing.index(self.server_def.task) :: len(sharing)]
        return [torch.device(name) for name in assigned or ["cpu"]]

    def start(self) -> None:
        """Begin to listen. A server that was stopped may be started again, but not once closed."""
        with self._lock:
            if self._closed:
                raise DlctlError(
                    f"the server of {self.server_def.task} is closed", "make a new one"
                )
            if self._store is None:
                listener, self._listener = self._listener or self._listen(), None
                self._bound_host, self._port = listener.getsockname()[:2]
                if self._key is None:
                    self._store = torch_compat.store_on(listener)
                else:
                    self._store = KeyedStoreServer(listener, self._key)
                self._stopped.clear()

    def stop(self) -> None:
        """Destroy this server's groups and free its port. The contents of its store are lost."""
        with self._lock:
            while self._groups:
                destroy_group(self._groups.popitem()[1])
            if self._default is not None and self._default is dist.group.WORLD:
                dist.destroy_process_group()
            if isinstance(self._store, KeyedStoreServer):
                self._store.close()
            while self._keyed_clients:
                self._keyed_clients.pop().close()
            self._default = self._store = None
            self._channel_counts.clear()
            self._stopped.set()

    def join(self, timeout: float | None = None) -> bool:
        """Wait until the server is stopped. Return False if `timeout` seconds pass first."""
        return self._stopped.wait(timeout)

    def close(self) -> None:
        """Stop the server for good."""
        with self._lock:
            self._closed = True
            self.stop()
            if self._listener:
                self._listener.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def process_group(self, *jobs: str, timeout: float = JOIN_SECONDS) -> dist.ProcessGroup:
        """Return a gloo group of these jobs, or of the cluster, once all its members have asked.

        Ranks go to the chief, the workers, then other jobs by name. If the process has no default
        group yet, this group becomes the default.
        """
        members = self._members(jobs)
        if members not in self._groups:
            store = self._rendezvous(members, "group", timeout)
            rank = members.index(self.server_def.task)
            group = make_group(
                store, rank, self._global_ranks(members), self._bound_host, COLLECTIVE_TIMEOUT
            )
            self._groups[members] = group
            # The first member's store must keep running until all members have connected.
            group.barrier().wait()
        return self._groups[members]

    def init_process_group(
        self,
        *jobs: str,
        backend: str = "gloo",
        timeout: float = JOIN_SECONDS,
        patience: timedelta = COLLECTIVE_TIMEOUT,
    ) -> None:
        """Set up torch's default group over these jobs, with any backend that torch supports.

        `timeout` limits the wait for the other members, and `patience` limits each collective.
        """
        members = self._members(jobs)
        store = self._rendezvous(members, "default", timeout)
        # gloo and NCCL take their network interface only from the environment.
        for name, value in interface_defaults(self._bound_host).items():
            os.environ.setdefault(name, value)
        rank = members.index(self.server_def.task)
        with non_preempting_threads():
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=len(members), timeout=patience
            )
        self._default = dist.group.WORLD

    def line(
        self,
        first: TaskName,
        second: TaskName,
        purpose: str,
        *,
        timeout: float = JOIN_SECONDS,
        patience: timedelta = COLLECTIVE_TIMEOUT,
    ) -> P2PChannel:
        """Return a point-to-point channel between two tasks, once both have asked for it.

        The store of `first` is their rendezvous. `timeout` limits the wait for the other task,
        and `patience` limits each send and receive.
        """
        members = (first, second)
        key = f"line/{purpose}/{first}/{second}"
        self._channel_counts[key] += 1  # The store still holds an earlier channel's keys.
        store = self._rendezvous(members, f"{key}/{self._channel_counts[key]}", timeout)
        rank = members.index(self.server_def.task)
        return P2PChannel(
            make_gloo_backend(store, rank, 2, self._bound_host, patience), members[1 - rank]
        )

    def _listen(self) -> socket.socket:
        self._host = listen_host(self.server_def)
        try:
            return network.listen(self._host, self._port or 0)
        except OSError as error:
            task, where = self.server_def.task, Address(self._host, self._port)
            raise HostError(
                f"{task} cannot listen on {where}: {str(error.strerror).lower()}",
                "it needs a free port, on an address of the machine that it runs on",
                task=str(task),
                host=self.server_def.address.host,
            ) from None

    def _members(self, jobs: Sequence[str]) -> tuple[TaskName, ...]:
        task, members = self.server_def.task, tuple(self.server_def.cluster.tasks(*jobs))
        if self._stopped.is_set():
            raise DlctlError(f"the server of {task} is not running", "call start() first")
        if task not in members:
            hint = f"only its members ask for a group; add {task.job} to it"
            raise SpecError(f"{task} is not in a group of {', '.join(jobs)}", hint)
        return members

    def _global_ranks(self, members: tuple[TaskName, ...]) -> list[int]:
        """Return the members' ranks in the default group, which dist.broadcast's `src` uses."""
        for world, group in self._groups.items():
            if group is dist.group.WORLD and set(members) <= set(world):
                return [world.index(member) for member in members]
        return list(range(len(members)))

    def _rendezvous(
        self, members: tuple[TaskName, ...], purpose: str, timeout: float
    ) -> dist.Store:
        """Wait until all members reach the first member's store, and return a prefix of it."""
        deadline = time.monotonic() + timeout
        host, port = self._store_address(members[0])
        # This server's store must not stop while this thread connects to it.
        is_first = members[0] == self.server_def.task
        while True:
            with self._lock if is_first else contextlib.nullcontext():
                if (client := self._try_connect(host, port, deadline)) is not None:
                    break
            self._wait_to_retry(
                deadline, f"{members[0]} to listen on {Address(host, port)}", timeout
            )
        client.set_timeout(timedelta(seconds=timeout))
        jobs = ",".join(dict.fromkeys(member.job for member in members))
        store = dist.PrefixStore(f"{self._key_prefix}/{purpose}/{jobs}", client)
        absent = [str(member) for member in members]
        try:
            store.set(str(self.server_def.task), "here")
            while absent := [name for name in absent if not store.check([name])]:
                self._wait_to_retry(
                    deadline, f"{', '.join(absent[:8])} to ask for the same group", timeout
                )
        except dist.DistError:
            problem = f"the server of {members[0]} stopped while its group was forming"
            raise LostPeerError(problem, "keep it running until all have joined") from None
        return store

    def _store_address(self, first: TaskName) -> tuple[str, int]:
        if first == self.server_def.task:
            return self._bound_host, self._port or 0
        address = task_address(self.server_def.cluster, first)
        if not address.port:
            hint = f"give it one in the cluster, like {address}:2222"
            raise SpecError(f"{first} has no port, so its peers cannot find it", hint)
        return address.host, address.port

    def _wait_to_retry(self, deadline: float, awaited: str, timeout: float) -> None:
        task = self.server_def.task
        if self._stopped.wait(0.01):
            raise DlctlError(f"the server of {task} was stopped while it waited for {awaited}")
        if time.monotonic() > deadline:
            has_key = ", that all have the same key" if self._key else ""
            hint = f"check that each is running{has_key}, and that no firewall stands between them"
            raise HostError(f"{task} waited {timeout:g} s for {awaited}", hint, task=str(task))

    def _try_connect(self, host: str, port: int, deadline: float) -> dist.Store | None:
        seconds = min(2.0, max(0.1, deadline - time.monotonic()))
        with contextlib.suppress(OSError, dist.DistError):
            if self._key is not None:
                self._keyed_clients.append(client := KeyedStore((host, port), self._key, seconds))
                return client
            # TCPStore's own retries log a stack trace each, and overrun their timeout.
            socket.create_connection((host, port), seconds).close()
            return dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
        return None
