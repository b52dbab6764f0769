"""One host of a run, from first contact until it is ready to fork tasks."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from dlctl.agent.probe.nvidia_smi import GpuReport
from dlctl.agent.probe.torch_builds import TorchBuild
from dlctl.backends.connector import Connector, is_this_machine
from dlctl.errors import HostError
from dlctl.hosts.agent_client import SILENCE_SECONDS, AgentClient, CallFailed
from dlctl.hosts.bootstrap import PYTHON_HINT, open_channel
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.sync.manifest import dlctl_manifest
from dlctl.protocol.frames import JsonObject
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.tasks import Resources
from dlctl.transport.sockets import as_socket, connect_unix
from dlctl.transport.stream import Stream

_CLOCK_TRIPS = 5
_INHERIT_SECONDS = 12
_TUNNEL_SECONDS = 120
_NVIDIA_SMI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def agent_name(launch: str, host: str) -> str:
    """Hosts may share a home folder."""
    return f"{launch}-{hashlib.sha256(host.encode()).hexdigest()[:8]}"


class Host:
    client: AgentClient
    facts: JsonObject
    """The agent's answer to `probe`."""

    def __init__(
        self,
        name: str,
        settings: HostSettings,
        launch: str,
        outfit: HostRequirements,
        dialer: Connector,
    ) -> None:
        self.name = name
        self.settings = settings
        self.agent_name = agent_name(launch, name)
        self.is_connected = False
        self._silence_seconds: float = SILENCE_SECONDS
        self.remote_calls: dict[str, Callable[[JsonObject], None]] = {}
        """Who gets the records of tasks that are no part of the run."""
        self.requirements = outfit
        self.variables = _NVIDIA_SMI_ORDER | dict(outfit.variables) | settings.variables
        self._dialer = dialer

    def connect(
        self,
        terms: JsonObject,
        offsets: dict[str, int],
        on_news: Callable[[JsonObject | HostError], None],
        *,
        create: bool,
        when_handled: Callable[[Callable[[], None]], None],
    ) -> None:
        """Start the run's agent there, or without `create`, only find it."""

        def pass_on(news: JsonObject | HostError) -> None:
            errand = (
                None if isinstance(news, HostError) else self.remote_calls.get(news.get("task", ""))
            )
            (errand or on_news)(news)  # type: ignore[arg-type]

        if self.is_connected:
            self.client.close()
        stream = self.open_agent_stream(create=create)
        # A closed channel otherwise means that the launcher has ended.
        terms = ({"reconnect": _TUNNEL_SECONDS} if stream.is_tunnelled else {}) | terms
        self.client = AgentClient(
            self.name, stream, self.open_agent_stream, terms, offsets, pass_on, when_handled
        )
        self.client.silence_seconds = self._silence_seconds
        self.is_connected = True

    @property
    def is_reachable(self) -> bool:
        return self.is_connected and not self.client.error

    def set_silence_timeout(self, seconds: float) -> None:
        """Until training starts, a host that is busy importing torch gets longer."""
        self._silence_seconds = seconds
        if self.is_connected:
            self.client.silence_seconds = seconds

    def open_agent_stream(self, *, create: bool = False) -> Stream:
        return open_channel(self._dialer, self.name, self.settings, self.agent_name, create=create)

    def connect_to_task(self, name: str) -> socket.socket:
        """A connection to the socket of this name, on which one of its tasks listens."""
        if is_this_machine(self.name, self.settings):
            with contextlib.suppress(
                OSError
            ):  # a path may be too long, with no /proc to shorten it
                return connect_unix(self.facts["folder"], name)
        place = (self._dialer, self.name, self.settings, self.agent_name)
        return as_socket(open_channel(*place, create=False, task_socket=name))

    def adopt_checkpoints(self, launches: Iterable[str], ended: Iterable[str]) -> None:
        """Take over the checkpoints that the run's earlier launches left there."""
        self.client.call("dismiss", agents=[agent_name(each, self.name) for each in ended])
        agents = [agent_name(launch, self.name) for launch in launches]
        if not self.client.call("inherit", agents=agents, seconds=_INHERIT_SECONDS):
            raise HostError(
                f"the run is still going on {self.name}",
                "watch it with `dlctl attach`, or end it with `dlctl stop`",
                host=self.name,
            )

    def delete_launches(self, launches: Iterable[str]) -> None:
        self.client.call_async("forget", agents=[agent_name(each, self.name) for each in launches])

    def probe(self) -> None:
        libraries, hidden = list(self.requirements.libraries), list(self.requirements.secret_names)
        # On this machine, the agent has inherited the environment of the user's own shell.
        logs_in = not is_this_machine(self.name, self.settings)
        self.facts = self.client.call(
            "probe", libraries=libraries, variables=self.variables, hidden=hidden, logs_in=logs_in
        )

    @property
    def resources(self) -> Resources:
        return Resources(**self.facts["resources"])

    @property
    def gpu_report(self) -> GpuReport:
        """Its driver and GPUs, whether or not its torch can use them."""
        return GpuReport.from_json(self.facts["nvidia"])

    @property
    def torch_build(self) -> TorchBuild | None:
        build = self.facts["torch_build"]
        return TorchBuild(**build) if build else None

    @property
    def keeps_torch(self) -> bool:
        """False if it has no torch, or if the user's requirements ask for another."""
        return self.requirements.keeps_torch(self.facts)

    def clock_offset(self, *, wall: bool = False) -> float:
        """What to add to the host's monotonic or wall clock to get the launcher's time."""
        trips = []
        for _ in range(_CLOCK_TRIPS):
            sent = time.time()
            theirs = self.client.call("clock", wall=wall)
            trip = time.time() - sent
            trips.append((trip, sent + trip / 2 - theirs))
        return min(trips)[1]

    def start_forkserver(self) -> None:
        """Ship dlctl, and have torch imported while the launcher does other things."""
        dlctl_manifest().ship_to_cache(self.client)
        self._warm_up()

    def _warm_up(self) -> Future[Any]:
        return self.client.call_async(
            "warm_up",
            library=dlctl_manifest().digest,
            modules=list(self.requirements.preload_modules),
            variables=self.variables,
        )

    def wait_for_forkserver(self) -> None:
        try:
            self.client.result(self._warm_up(), "import torch")
        except CallFailed as error:
            if error.errno == "EINTR":
                problem = f"{self.name}: the process that imports torch {error.reason}"
                hint = "check that the host has memory to spare, then run the same command again"
                raise HostError(problem, hint, host=self.name) from None
            raise HostError(
                f"{self.name}: {self.facts['python']} cannot import what a task needs: "
                f"{error.reason}",
                f"repair that installation, or {PYTHON_HINT}",
                host=self.name,
            ) from None

    def claim_gpus(self, devices: list[str]) -> None:
        if devices:  # a host that rejoins may have lost a GPU
            self.resources.check_gpus(self.name, devices)
        if devices and (taken := self.client.call("claim_gpus", devices=devices)):
            raise gpus_in_use(self.name, taken)

    def reserve_port(self, task: str, address: str, port: int | None) -> int:
        try:
            return self.client.call("reserve_port", task=task, address=address, port=port or 0)
        except CallFailed as error:
            busy = error.errno == "EADDRINUSE"
            cause = "is in use" if busy else f"cannot be opened: {error.reason.lower()}"
            raise HostError(
                f"{self.name}: port {port or 'any'} for {task} {cause}",
                "choose another, or leave the port out to get a free one",
                host=self.name,
                task=task,
            ) from None

    def start_task(
        self,
        task: str,
        generation: int,
        entry: str,
        order: JsonObject,
        variables: Mapping[str, str] | None = None,
        gpus: Sequence[int] | None = None,
    ) -> None:
        """Fork a task that calls `entry` (`module:function`) with a TaskLink holding `order`.

        With `gpus`, it sees only the GPUs that have these indexes, in this order.
        """
        self.client.call(
            "start_task",
            task=task,
            generation=generation,
            entry=entry,
            order=order,
            variables=variables or {},
            gpus=gpus,
        )


def gpus_in_use(host: str, gpus: list[str]) -> HostError:
    """Make the error for GPUs that another run has claimed."""
    return HostError(
        f"{host}: another dlctl run is using {', '.join(gpus)}",
        "wait for it to end, or name other GPUs under the host's `devices`",
        host=host,
    )
