"""The machine on which a run's job is submitted: this one, or a login node over SSH."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import dlctl
from dlctl.backends.connector import Connector
from dlctl.errors import HostError
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.bootstrap import PYTHON_HINT
from dlctl.hosts.environment.requirements import LIBRARIES, HostRequirements
from dlctl.hosts.fleet import Fleet, first_lease, new_launch_id
from dlctl.hosts.host import Host
from dlctl.hosts.provision import Provisioner
from dlctl.hosts.sync.transfer import download, list_remote, read_chunks, upload
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.slurm.commands import Slurm
from dlctl.protocol import rpc
from dlctl.protocol.files import CHUNK_BYTES, remove_tree
from dlctl.records.folder import RunFolder
from dlctl.records.slurm_job import SlurmJob
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST, Address
from dlctl.spec.cluster.config import ClusterConfig, HostSettings

_PACKAGE = Path(dlctl.__file__).parent
_SUPERVISOR_LIBRARIES = {"jinja2": (3, 1), "packaging": (23,), "pathspec": (1,)}
_SUPERVISOR_PACKAGES = ["google-crc32c>=1.5", "pip>=23.2", "protobuf>=4.22", "pyyaml>=6"]
_RUN, _LIBRARY = "run", ".library"
_LINK_RUN = f'cd -P "../../runs/$1" && ln -sfn "$PWD" "$OLDPWD/{_RUN}" && pwd'


@dataclasses.dataclass(frozen=True)
class JobPaths:
    """Where the job finds its Python, dlctl's code and its run folder."""

    python: str
    library: str
    folder: str


class LoginNode:
    """This machine as the login node. The job writes straight into the run folder."""

    def __init__(self, cluster: ClusterConfig, connector: Connector) -> None:
        self.slurm = Slurm()
        self._connector = connector
        self._name = LOCALHOST
        self._settings = cluster.settings_for(Address(LOCALHOST))

    def prepare(
        self,
        folder: RunFolder,
        job: SlurmJob,
        inputs: RunInputs,
        requirements: HostRequirements,
        on_progress: Callable[[str], None],
    ) -> JobPaths:
        """Install packages and download weights into the shared caches, as nodes may be offline."""
        if requirements.lines or inputs.model:
            self._provision(self._settings, requirements, inputs, on_progress)
        return JobPaths(sys.executable, str(_PACKAGE.parent), str(folder.path))

    def request_stop(self, folder: RunFolder, job: SlurmJob) -> None:
        folder.stop_request.touch()

    def update(self, folder: RunFolder, job: SlurmJob, tasks: list[str]) -> None:
        """Bring the run folder's events, and these tasks' logs, up to date."""

    def fetch(self, folder: RunFolder, job: SlurmJob) -> bool:
        """Bring the whole run folder up to date. Returns false if the job's folder is gone."""
        return True

    def forget(self, job: SlurmJob) -> None:
        """Delete what was kept for the job outside the run folder."""

    def close(self) -> None:
        """End any connection."""

    def _provision(
        self,
        settings: HostSettings,
        requirements: HostRequirements,
        inputs: RunInputs,
        on_progress: Callable[[str], None],
    ) -> str:
        """Provision the login node like a host, and return the Python that tasks would get."""
        fleet = Fleet({self._name: settings}, requirements, self._connector, Interrupts())
        fleet.safe_to_delete = {self._name}
        code, model = inputs.code_manifest, inputs.model
        with contextlib.closing(fleet):
            Provisioner(fleet, code, model, on_progress=on_progress).provision()
            return fleet.hosts[self._name].facts["python"]


class RemoteLoginNode(LoginNode):
    """A login node over SSH. The job has a run folder there, which the local one mirrors.

    An agent runs there only for as long as this object is connected.
    """

    def __init__(
        self, login: str, cluster: ClusterConfig, connector: Connector, variables: Mapping[str, str]
    ) -> None:
        super().__init__(cluster, connector)
        address = Address.parse(login)
        self._name, self._settings = address.host, cluster.settings_for(address)
        self._variables = variables
        self.slurm = Slurm(self._run, self._name)
        self._fleet: Fleet | None = None
        self._linked: tuple[str | None, str] = (None, "")

    def prepare(
        self,
        folder: RunFolder,
        job: SlurmJob,
        inputs: RunInputs,
        requirements: HostRequirements,
        on_progress: Callable[[str], None],
    ) -> JobPaths:
        # A login node has no GPU by which to choose a build of torch.
        if not self._host.facts["torch"]:
            problem = f"{self._name}: {self._host.facts['python']} has no torch"
            raise HostError(problem, f"install the build for the nodes' GPUs, or {PYTHON_HINT}")
        for_supervisor = dataclasses.replace(
            requirements,
            libraries=LIBRARIES | _SUPERVISOR_LIBRARIES,
            lines=[*requirements.source_lines(), *_SUPERVISOR_PACKAGES],
            local_digest="",
            preload_modules=(),
        )
        python = self._provision(self._settings, for_supervisor, inputs, on_progress)
        if requirements.lines:
            # The job's tasks start from the same Python, and so find this environment in the cache.
            chosen = self._settings.python or python
            settings = self._settings.model_copy(update={"python": chosen})
            without_torch = dataclasses.replace(requirements, preload_modules=())
            self._provision(settings, without_torch, inputs, on_progress)
        on_progress(f"copying the run to {self._name}")
        job.remote_folder = new_launch_id()
        self._shell('mkdir -p -m 700 "../../runs/$1"', job.remote_folder)
        path = self._open_run(job)
        with tempfile.NamedTemporaryFile(dir=folder.path.parent) as archive:
            with tarfile.open(archive.name, "w") as tar:
                tar.add(folder.path, ".")
                tar.add(_PACKAGE, f"{_LIBRARY}/dlctl", filter=_without_bytecode)
            upload(self._host.client, "run.tar", read_chunks(Path(archive.name)))
        self._shell(f"tar -xf run.tar --no-same-owner -C {_RUN}/ && rm run.tar")
        return JobPaths(python, f"{path}/{_LIBRARY}", path)

    def request_stop(self, folder: RunFolder, job: SlurmJob) -> None:
        if self._has_run(job):
            self._open_run(job)
            self._shell(f'touch "{_RUN}/$1"', folder.stop_request.name)

    def update(self, folder: RunFolder, job: SlurmJob, tasks: list[str]) -> None:
        self._open_run(job)
        for path in [*map(folder.log, tasks), folder.events]:
            self._append_new(folder, path)

    def fetch(self, folder: RunFolder, job: SlurmJob) -> bool:
        if not self._has_run(job):
            return False
        self._open_run(job)
        left_out = " ".join(f"--exclude=./{n}" for n in (_LIBRARY, folder.slurm_job.name))
        self._shell(f"mkdir -p out && tar -cf out/run.tar --format=posix {left_out} -C {_RUN}/ .")
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder.path) as temporary:
            archive, files = Path(temporary, "run.tar"), Path(temporary, "files")
            download(self._host.client, list_remote(self._host.client, "out")["run.tar"], archive)
            with tarfile.open(archive) as tar:
                tar.extractall(files, filter=_if_safe)
            for path in sorted(files.iterdir(), key=lambda path: path.name == folder.events.name):
                if path.is_dir():
                    remove_tree(folder.path / path.name)
                shutil.move(path, folder.path / path.name)
        return True

    def forget(self, job: SlurmJob) -> None:
        if job.remote_folder:
            self._shell('rm -rf "../../runs/$1"', job.remote_folder)

    def close(self) -> None:
        if self._fleet:
            self._fleet.close()
        self._fleet, self._linked = None, (None, "")

    @property
    def _host(self) -> Host:
        """The connected login node. After an outage, it gets a new agent."""
        if self._fleet and not self._fleet.hosts[self._name].is_reachable:
            self.close()
        if self._fleet is None:
            fleet = Fleet(
                {self._name: self._settings},
                HostRequirements(),
                self._connector,
                Interrupts(),
                lease=first_lease(patience=60),
            )
            fleet.safe_to_delete, self._fleet = {self._name}, fleet
            fleet.connect(fleet.hosts[self._name])
            fleet.hosts[self._name].probe()
        return self._fleet.hosts[self._name]

    def _run(self, command: list[str], stdin: str) -> rpc.CommandResult:
        call = rpc.RunCommand(command=command, stdin=stdin, variables=self._variables)
        return self._host.client.call(call)

    def _shell(self, script: str, *arguments: str) -> str:
        result = self._run(["/bin/sh", "-c", script, "sh", *arguments], "")
        if result["code"]:
            problem = f"{self._name}: {result['stderr'].strip().rpartition(os.linesep)[2]}"
            raise HostError(
                problem, "check ~/.cache/dlctl/runs there, and its space", host=self._name
            )
        return result["stdout"]

    def _has_run(self, job: SlurmJob) -> bool:
        return not self._run(["test", "-d", f"../../runs/{job.remote_folder}"], "")["code"]

    def _open_run(self, job: SlurmJob) -> str:
        """Link the run's folder into the agent's, where calls can reach it. Returns its path."""
        # Reading `_host` reconnects after an outage, and a new agent has no link.
        if self._host and self._linked[0] != job.remote_folder:
            self._linked = job.remote_folder, self._shell(_LINK_RUN, job.remote_folder or "")[:-1]
        return self._linked[1]

    def _append_new(self, folder: RunFolder, path: Path) -> None:
        """Append whole lines only, as a new supervisor drops a last line that was cut short."""
        remote = f"{_RUN}/{path.relative_to(folder.path)}"
        with contextlib.suppress(CallFailed), path.open("ab") as file:
            has_more = True
            while has_more:
                read = rpc.ReadChunk(path=remote, offset=file.tell(), size=CHUNK_BYTES)
                data = self._host.client.call(read)
                has_more, lines = len(data) == CHUNK_BYTES, data[: data.rfind(b"\n") + 1]
                file.write(data if has_more and not lines else lines)  # a line may fill a chunk


def login_node_for(
    cluster: ClusterConfig, connector: Connector, variables: Mapping[str, str] | None = None
) -> LoginNode:
    """Return the cluster's login node. sbatch hands `variables` on to the job."""
    if cluster.slurm and cluster.slurm.login:
        return RemoteLoginNode(cluster.slurm.login, cluster, connector, variables or {})
    return LoginNode(cluster, connector)


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


def _if_safe(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
    """Skip a link that leads out of the run folder. The user made it here, and it stays."""
    with contextlib.suppress(tarfile.FilterError):
        return tarfile.data_filter(member, destination)
    return None
