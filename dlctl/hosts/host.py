"""One host of a run: the connection to its agent, and what the agent has reported about it."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future

from dlctl.agent.probe.nvidia_smi import GpuReport
from dlctl.agent.probe.torch_builds import TorchBuild
from dlctl.backends.connector import Connector
from dlctl.errors import HostError
from dlctl.hosts.agent_client import SILENCE_SECONDS, AgentClient, AgentMessage, CallFailed
from dlctl.hosts.bootstrap import PYTHON_HINT, open_channel
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.sync.manifest import dlctl_manifest
from dlctl.protocol import rpc
from dlctl.protocol.events import is_task_event
from dlctl.protocol.host_facts import HostFacts
from dlctl.protocol.session import Lease, SpoolOffsets
from dlctl.protocol.task_events import TaskEvent
from dlctl.protocol.task_specs import TaskSpec
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.placement.resources import Resources
from dlctl.transport.sockets import as_socket, connect_unix
from dlctl.transport.stream import Stream

logger = logging.getLogger(__name__)

NVIDIA_SMI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
"""Numbers GPUs as nvidia-smi does. In CUDA's default order, cuda:0 may not be the claimed GPU."""
_CLOCK_ROUND_TRIPS = 5
_EARLIER_AGENT_EXIT_SECONDS = 12
_TUNNEL_RECONNECT_SECONDS = 120


def agent_name(launch_id: str, host: str) -> str:
    """Return the name of a launch's agent. It differs by host, as hosts may share a home folder."""
    return f"{launch_id}-{hashlib.sha256(host.encode()).hexdigest()[:8]}"


class Host:
    """The launcher's handle on one host, for one launch."""

    client: AgentClient
    """The connection to the agent. `connect` sets it."""
    facts: HostFacts
    """What the agent has reported about the host. `probe` sets it."""

    def __init__(
        self,
        name: str,
        settings: HostSettings,
        launch_id: str,
        requirements: HostRequirements,
        connector: Connector,
    ) -> None:
        self.name = name
        self.settings = settings
        self.requirements = requirements
        self.agent_name = agent_name(launch_id, name)
        self.variables = NVIDIA_SMI_ORDER | dict(requirements.variables) | settings.variables
        self.reserved_gpus: Sequence[str] = ()
        self.is_connected = False
        self.connect_seconds = 0.0
        """How long `connect` took to log in and reach the agent."""
        self.remote_calls: dict[str, Callable[[TaskEvent], None]] = {}
        """The receiver of each remote call's events, by task name. These skip the inbox."""
        self._connector = connector
        self.is_local = connector.backend_for(name, settings).is_local
        self._silence_seconds: float = SILENCE_SECONDS

    # The connection

    def connect(
        self,
        lease: Lease,
        offsets: SpoolOffsets,
        on_message: Callable[[AgentMessage], None],
        *,
        create: bool,
        when_handled: Callable[[Callable[[], None]], None],
    ) -> None:
        """Connect to the launch's agent. With `create`, start the agent if it is not running."""

        def route(message: AgentMessage) -> None:
            if (
                not isinstance(message, HostError)
                and is_task_event(message)
                and (receiver := self.remote_calls.get(message["task"]))
            ):
                receiver(message)
            else:
                on_message(message)

        if self.is_connected:
            self.client.close()
        logger.debug("%s: connecting to agent %s", self.name, self.agent_name)
        started = time.monotonic()
        stream = self.open_agent_stream(create=create)
        lease = lease.copy()
        if stream.is_tunnelled:
            # A closed channel normally means that the launcher has exited, but a tunnel may fail.
            lease.setdefault("reconnect", _TUNNEL_RECONNECT_SECONDS)
        self.client = AgentClient(
            self.name, stream, self.open_agent_stream, lease, offsets, route, when_handled
        )
        self.client.silence_seconds = self._silence_seconds
        self.is_connected = True
        self.connect_seconds = time.monotonic() - started
        logger.info("%s: connected in %.2f s", self.name, self.connect_seconds)

    @property
    def is_reachable(self) -> bool:
        return self.is_connected and not self.client.error

    def set_silence_timeout(self, seconds: float) -> None:
        """Replace the default timeout, which is long because a host may be busy importing torch."""
        self._silence_seconds = seconds
        if self.is_connected:
            self.client.silence_seconds = seconds

    def open_agent_stream(self, *, create: bool = False) -> Stream:
        """Open a new byte stream to the agent."""
        return open_channel(
            self._connector, self.name, self.settings, self.agent_name, create=create
        )

    def connect_to_task(self, socket_name: str) -> socket.socket:
        """Connect to a Unix socket on which one of the host's tasks listens."""
        if self.is_local:
            # This fails if the path is too long and there is no /proc to shorten it with.
            with contextlib.suppress(OSError):
                return connect_unix(self.facts["folder"], socket_name)
        agent = (self._connector, self.name, self.settings, self.agent_name)
        return as_socket(open_channel(*agent, create=False, task_socket=socket_name))

    # What the host has

    def probe(self) -> None:
        """Ask the agent about the host's Python, packages, GPUs and network."""
        self.facts = facts = self.client.call(
            rpc.ProbeHost(
                libraries=list(self.requirements.libraries),
                variables=self.variables,
                secret_names=list(self.requirements.secret_names),
                # A local agent has already inherited the environment of the user's shell.
                logs_in=not self.is_local,
            )
        )
        logger.info(
            "%s: Python %s at %s, torch %s, GPUs %s, agent folder %s",
            self.name,
            facts["python_version"],
            facts["python"],
            facts["torch"],
            list(facts["nvidia"]["gpus"]),
            facts["folder"],
        )

    @property
    def resources(self) -> Resources:
        return Resources(**self.facts["resources"], reserved=self.reserved_gpus)

    @property
    def gpu_report(self) -> GpuReport:
        """The host's driver and GPUs, whether or not its torch can use them."""
        return GpuReport.from_json(self.facts["nvidia"])

    @property
    def torch_build(self) -> TorchBuild | None:
        build = self.facts["torch_build"]
        return TorchBuild(**build) if build else None

    @property
    def keeps_torch(self) -> bool:
        """False if the host has no torch, or if the user's requirements ask for another."""
        return self.requirements.keeps_torch(self.facts)

    @property
    def missing_packages(self) -> list[str]:
        """The requirements that the host does not meet."""
        return self.requirements.missing(self.facts)

    def clock_offset(self, *, wall: bool = False) -> float:
        """Return what to add to the host's monotonic or wall clock to get the launcher's time."""
        samples = []
        for _ in range(_CLOCK_ROUND_TRIPS):
            sent_at = time.time()
            host_time = self.client.call(rpc.ReadClock(wall=wall))
            round_trip = time.time() - sent_at
            samples.append((round_trip, sent_at + round_trip / 2 - host_time))
        return min(samples)[1]  # the fastest round trip has the smallest error

    # Earlier launches of the same run

    def adopt_checkpoints(self, launch_ids: Iterable[str], ended_ids: Iterable[str]) -> None:
        """Take over the checkpoints and outputs that the run's earlier launches left here."""
        self.client.call(rpc.StopAgents(agents=self.agent_names(ended_ids)))
        agents, seconds = self.agent_names(launch_ids), _EARLIER_AGENT_EXIT_SECONDS
        logger.debug("%s: adopting the files of agents %s", self.name, agents)
        if not self.client.call(rpc.InheritFiles(agents=agents, seconds=seconds)):
            raise HostError(
                f"the run is still going on {self.name}",
                "watch it with `dlctl attach`, or end it with `dlctl stop`",
                host=self.name,
            )

    def delete_launches(self, launch_ids: Iterable[str]) -> None:
        """Remove what these launches left on the host, without waiting for it."""
        self.client.call_async(rpc.RemoveAgentFolders(agents=self.agent_names(launch_ids)))

    def agent_names(self, launch_ids: Iterable[str]) -> list[str]:
        """Return the names that these launches' agents have on this host."""
        return [agent_name(launch_id, self.name) for launch_id in launch_ids]

    # Tasks

    def start_forkserver(self) -> None:
        """Ship dlctl's code, and have the host import torch while the launcher does other work."""
        dlctl_manifest().ship_to_cache(self.client)
        logger.debug("%s: starting the fork server", self.name)
        self._request_forkserver()

    def wait_for_forkserver(self) -> None:
        """Wait until the fork server has imported torch. It is started again if it has died."""
        try:
            self.client.result(self._request_forkserver(), "import torch")
        except CallFailed as error:
            if error.errno == "EINTR":
                problem = f"{self.name}: the process that imports torch {error.reason}"
                hint = "check that the host has memory to spare, then run the same command again"
                raise HostError(problem, hint, host=self.name) from None
            # A supervisor that took the run over has not probed the host.
            python = self.facts["python"] if hasattr(self, "facts") else "its Python"
            raise HostError(
                f"{self.name}: {python} cannot import what a task needs: {error.reason}",
                f"repair that installation, or {PYTHON_HINT}",
                host=self.name,
            ) from None

    def _request_forkserver(self) -> Future[None]:
        requirements, warm = self.requirements, None
        if requirements.warm_modules:
            warm = rpc.WarmSettings(
                modules=list(requirements.warm_modules),
                secret_names=list(requirements.secret_names),
                keep_seconds=requirements.keep_warm_seconds,
            )
        return self.client.call_async(
            rpc.StartForkServer(
                library=dlctl_manifest().digest,
                modules=list(requirements.preload_modules),
                variables=self.variables,
                warm=warm,
            )
        )

    def reserve_port(self, task: str, address: str, port: int | None) -> int:
        """Hold this port, or any free one, until the task starts. Return the port."""
        try:
            return self.client.call(rpc.ReservePort(task=task, address=address, port=port or 0))
        except CallFailed as error:
            is_busy = error.errno == "EADDRINUSE"
            cause = "is in use" if is_busy else f"cannot be opened: {error.reason.lower()}"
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
        spec: TaskSpec,
        variables: Mapping[str, str] | None = None,
        gpus: Sequence[int] | None = None,
    ) -> None:
        """Fork a task that calls `entry` (`module:function`) with a `TaskContext` holding `spec`.

        With `gpus`, the task sees only the GPUs that have these indexes, in this order.
        """
        logger.debug("%s: starting %s of generation %d (%s)", self.name, task, generation, entry)
        self.client.call(
            rpc.StartTask(
                task=task,
                generation=generation,
                entry=entry,
                spec=spec,
                variables=variables or {},
                gpus=gpus,
            )
        )
