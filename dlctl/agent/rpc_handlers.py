"""Carries out the calls that protocol/rpc.py declares, with one method for each call.

The calls about a script's outputs are passed on to script_handlers.py.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import shutil
import socket
import threading
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol import checkpoint_layout, failover, files, gpu_usage, rpc, script_rpc
from ..protocol.keyed_socket import KeyedListener, derive_key
from ..protocol.paths import CHECKPOINTS, CODE, blob_store_folder
from ..protocol.rpc import HANDLERS, Call, Reply, handles
from . import cleanup, network
from .commands import run_command
from .gpu_locks import GpuLocks
from .probe import hardware, login, nvidia_smi, packages
from .redaction import Redactor
from .standby import Standby, SupervisorSetup
from .storage import build_cache, python_env
from .storage.blob_store import KEEP_SECONDS, BlobStore
from .tasks.manager import TaskManager

if TYPE_CHECKING:
    from ..protocol.commands import TaskCommand
    from ..protocol.host_facts import HostFacts
    from ..protocol.session import Lease
    from ..protocol.task_specs import TaskSpec
    from .script_handlers import ScriptHandlers

logger = logging.getLogger(__name__)


_MAX_PARALLEL_DIALS = 64


class RpcHandlers:
    """The handlers of the calls, and the state that they share. Each call has its own thread."""

    def __init__(
        self, folder: Path, tasks: TaskManager, redactor: Redactor, standby: Standby
    ) -> None:
        self._key = os.urandom(32).hex()
        """The run's key. Until a launcher sends it, this is one that no one else has."""
        self._folder = folder
        self._tasks = tasks
        self._redactor = redactor
        self._login: login.Login | None = None
        self._gpu_uuids: dict[str, str] = {}
        self._gpu_locks = GpuLocks()
        self._beacon: KeyedListener | None = None
        self._reserved_ports: dict[str, socket.socket] = {}
        self._scripts: ScriptHandlers | None = None
        self._scripts_lock = threading.Lock()
        self._build_cache = build_cache.BuildCache()
        self._cached_trees: dict[str, Path] = {}
        self._python = python_env.PythonEnv(self._build_cache)
        self._supervisor_python = self._python
        self._task_variables: Mapping[str, str] | None = None
        self._standby = standby

    def handle(self, call: Call[Reply]) -> Reply:
        is_for_script = type(call).__module__ == script_rpc.__name__
        owner = self._script_handlers() if is_for_script else self
        return HANDLERS[type(call)](owner, **vars(call))

    def on_new_supervisor(self, lease: Lease) -> None:
        self._key = lease.get("key", self._key)
        self._gpu_locks.claimant = lease.get("claimant", self._gpu_locks.claimant)

    def close(self) -> None:
        """Kill the installer and all tasks, and prune the host's caches."""
        if self._scripts:
            self._scripts.stop_copying()
        self._python.close()
        self._supervisor_python.close()
        self._tasks.close()
        self._gpu_locks.close()
        for folder in build_cache.evict_unused(KEEP_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)
        if blob_store_folder().exists():
            _blob_store().prune()

    # The host and its Python

    @handles(rpc.ProbeHost)
    def probe_host(
        self,
        libraries: list[str],
        variables: Mapping[str, str],
        secret_names: list[str],
        logs_in: bool,
    ) -> HostFacts:
        self._redactor.add_secrets(variables[name] for name in secret_names if name in variables)
        self._login = self._login or (login.read() if logs_in else login.current())
        environment = self._environment(variables)
        self._python.update_sys_path(self._login.path, environment)
        versions, hidden = packages.installed(), self._python.hidden_packages
        report = nvidia_smi.query(environment)
        build = hardware.build_for(report)
        if build and build.cuda:
            build = build._replace(nccl=versions.get(f"nvidia-nccl-cu{build.cuda.split('.')[0]}"))
        resources = hardware.resources_with(report, build)
        self._gpu_uuids = uuids = resources["uuids"]
        claimed = [name for name, uuid in uuids.items() if self._gpu_locks.is_held_elsewhere(uuid)]
        markers = python_env.markers()
        torch = build.version if build else None
        logger.debug("probed %s: torch %s, %d usable GPUs", self._python.path, torch, len(uuids))
        return {
            "python": self._python.path,
            "python_version": markers["python_full_version"],
            "missing": [name for name in libraries if not _is_importable(name)],
            "packages": {name: version for name, version in versions.items() if name not in hidden},
            "hidden_packages": hidden,
            "markers": markers,
            "disk_bytes": shutil.disk_usage(self._folder).free,
            "torch": torch,
            "torch_build": build.to_json() if build else None,
            "nvidia": report.to_json(),
            "resources": {**resources, "claimed": claimed},
            "login_error": self._login.error,
            "network": network.describe(),
            "folder": str(self._folder),
        }

    @handles(rpc.ReadClock)
    def read_clock(self, wall: bool = False) -> float:
        return time.time() if wall else time.monotonic()

    @handles(rpc.InstallPackages)
    def install_packages(
        self,
        spec: rpc.InstallSpec,
        pip: str | None,
        variables: Mapping[str, str],
        for_supervisor: bool = False,
    ) -> None:
        project, shipped_pip = self._folder / CODE, self._cached_trees.get(pip or "")
        python = self._python
        if for_supervisor:  # the script is running, and would find files in its folder
            self._supervisor_python = python = python.copy()
            project = self._folder
        try:
            python.install(spec, project, shipped_pip, self._environment(variables))
        except RuntimeError as error:
            raise RuntimeError(self._redactor(str(error))) from None

    @handles(rpc.ReadInstallProgress)
    def read_install_progress(self) -> str:
        output = self._python.installer_output
        return self._redactor(output[-1]) if output else ""

    @handles(rpc.ClaimGpus)
    def claim_gpus(self, devices: list[str], skips_queue: bool = False) -> list[str]:
        locks, uuids = self._gpu_locks, self._gpu_uuids
        taken = [
            each for each in devices if not locks.acquire(uuids[each], skips_queue=skips_queue)
        ]
        locks.announce()
        logger.debug("locking the GPUs %s; held by other runs: %s", devices, taken)
        return taken

    @handles(rpc.ReleaseGpus)
    def release_gpus(self, devices: list[str]) -> None:
        for device in self._gpu_uuids.keys() & devices:
            self._gpu_locks.release(self._gpu_uuids[device])

    @handles(gpu_usage.ReadGpuUsage)
    def read_gpu_usage(self, variables: Mapping[str, str]) -> list[gpu_usage.GpuUsage]:
        from .probe.gpu_usage import read  # most agents need not compile this

        return read(self._environment(variables))

    @handles(gpu_usage.PostClaim)
    def post_claim(self, claim: gpu_usage.Claim | None, uuids: list[str]) -> gpu_usage.ClaimListing:
        return self._gpu_locks.post(claim, uuids)

    @handles(rpc.RunCommand)
    def run_command(
        self, command: list[str], stdin: str, variables: Mapping[str, str]
    ) -> rpc.CommandResult:
        return run_command(command, stdin, self._environment(variables))

    # Files

    @handles(rpc.WriteChunk)
    def write_chunk(self, path: str, offset: int, blob: bytes) -> None:
        files.write_chunk(self._path(path), offset, zlib.decompress(blob))

    @handles(rpc.ReadChunk)
    def read_chunk(self, path: str, offset: int, size: int) -> bytes:
        return files.read_chunk(self._path(path), offset, size)

    @handles(rpc.ListFiles)
    def list_files(self, folder: str) -> dict[str, tuple[int, str]]:
        return files.list_files(self._path(folder))

    @handles(rpc.RemoveFolder)
    def remove_folder(self, folder: str) -> None:
        logger.debug("removing %s", folder)
        shutil.rmtree(self._path(folder), ignore_errors=True)

    @handles(rpc.UnpackFiles)
    def unpack_files(self, pack: str, contents: rpc.PackContents) -> None:
        logger.debug("adding %d files to the blob store", len(contents))
        _blob_store().unpack(self._path(pack), contents)

    @handles(rpc.CheckOutTree)
    def check_out_tree(self, tree: str, destination: str, read_only: bool) -> list[str]:
        return _blob_store().check_out(tree, self._path(destination), read_only)

    @handles(rpc.CacheTree)
    def cache_tree(self, tree: str) -> list[str]:
        def check_out(folder: Path) -> None:
            if missing := _blob_store().check_out(tree, folder):
                raise LookupError(missing)

        try:
            self._cached_trees[tree] = self._build_cache.get_or_build(
                f"code-{tree[:16]}", check_out
            )
        except LookupError as error:
            return error.args[0]
        return []

    # The network

    @handles(rpc.OpenBeacon)
    def open_beacon(self, address: str, token: str) -> tuple[str, int]:
        self.close_beacon()
        self._beacon = network.open_beacon(network.listen(address, 0), self._key_for(token))
        return self._beacon.address, self._beacon.port

    @handles(rpc.CloseBeacon)
    def close_beacon(self) -> None:
        if self._beacon:
            self._beacon.close()

    @handles(rpc.ReachBeacons)
    def reach_beacons(
        self, beacons: Sequence[rpc.BeaconAddress], seconds: float
    ) -> list[str | None]:
        from concurrent.futures import ThreadPoolExecutor  # not needed until the agent has started

        def why_unreachable(beacon: rpc.BeaconAddress) -> str | None:
            return network.why_unreachable(beacon[:2], self._key_for(beacon[2]), seconds)

        with ThreadPoolExecutor(_MAX_PARALLEL_DIALS) as pool:
            return list(pool.map(why_unreachable, beacons))

    @handles(rpc.MeasureLink)
    def measure_link(self, beacon: rpc.BeaconAddress, seconds: float) -> float:
        return network.measure_bytes_per_second(beacon[:2], self._key_for(beacon[2]), seconds)

    @handles(rpc.ReservePort)
    def reserve_port(self, task: str, address: str, port: int) -> int:
        if previous := self._reserved_ports.pop(task, None):
            previous.close()
        self._reserved_ports[task] = listener = network.listen(address, port)
        port = listener.getsockname()[1]
        logger.debug("reserved port %d on %s for %s", port, address, task)
        return port

    @handles(rpc.ReleasePorts)
    def release_ports(self, tasks: list[str]) -> None:
        for task in self._reserved_ports.keys() & tasks:
            self._reserved_ports.pop(task).close()

    # Tasks

    @handles(rpc.StartForkServer)
    def start_fork_server(
        self,
        library: str,
        modules: list[str],
        variables: Mapping[str, str],
        warm: rpc.WarmSettings | None = None,
    ) -> None:
        # A later supervisor may lack the secrets among the variables.
        self._task_variables = self._task_variables or variables
        environment = self._python.task_variables(self._environment(self._task_variables))
        code = self._cached_trees[library]
        self._tasks.start_fork_server(self._python.path, code, modules, environment, warm)

    @handles(rpc.ListWarmParents)
    def list_warm_parents(self) -> list[float]:
        from .tasks.warm_client import seconds_left  # most agents need not load this

        return seconds_left()

    @handles(rpc.EndWarmParents)
    def end_warm_parents(self) -> int:
        from .tasks.warm_client import end_all

        return end_all()

    @handles(rpc.StartTask)
    def start_task(
        self,
        task: str,
        generation: int,
        entry: str,
        spec: TaskSpec,
        variables: Mapping[str, str],
        gpus: Sequence[int] | None = None,
    ) -> None:
        listener, secret = self._reserved_ports.pop(task, None), self._key_for("tasks")
        self._tasks.start(task, generation, entry, spec, variables, gpus, listener, secret)

    @handles(rpc.SignalTasks)
    def signal_tasks(self, command: TaskCommand, up_to: int) -> None:
        for task in self._tasks.select(up_to=up_to):
            task.send(command)

    @handles(rpc.KillTasks)
    def kill_tasks(self, up_to: int | None = None, names: Sequence[str] | None = None) -> None:
        self._tasks.kill(self._tasks.select(names, up_to))

    @handles(rpc.DumpStack)
    def dump_stack(self, task: str) -> str:
        return "".join(each.dump_stack() for each in self._tasks.select([task]))

    # Checkpoints

    @handles(rpc.ListCheckpoints)
    def list_checkpoints(self) -> checkpoint_layout.CheckpointListing:
        return checkpoint_layout.list_parts(self._folder / CHECKPOINTS)

    @handles(rpc.VerifyCheckpointPart)
    def verify_checkpoint_part(self, checkpoint: str, part: str) -> str | None:
        location = (self._folder / CHECKPOINTS, checkpoint, part)
        if damage := checkpoint_layout.find_damage(*location):
            logger.info("removing a damaged part of %s: %s", checkpoint, damage)
            checkpoint_layout.manifest_file(*location).unlink(missing_ok=True)
            checkpoint_layout.data_file(*location).unlink(missing_ok=True)
        return damage

    @handles(rpc.WritePartManifest)
    def write_part_manifest(
        self, checkpoint: str, part: str, manifest: checkpoint_layout.PartManifest
    ) -> None:
        path = checkpoint_layout.manifest_file(self._folder / CHECKPOINTS, checkpoint, part)
        checkpoint_layout.write_manifest(path, manifest)

    @handles(rpc.RemoveCheckpoints)
    def remove_checkpoints(self, names: list[str]) -> None:
        logger.debug("removing the checkpoints %s", names)
        checkpoint_layout.remove(self._folder / CHECKPOINTS, names)

    # Failover

    @handles(failover.StandBy)
    def stand_by(self, host: str, address: str, run_file: str, library: str, seconds: float) -> int:
        def python() -> tuple[str, dict[str, str]]:
            variables = self._environment(self._task_variables or {})
            return self._supervisor_python.path, self._supervisor_python.task_variables(variables)

        setup = SupervisorSetup(
            host, run_file, self._cached_trees[library], seconds, self._key_for("agents"), python
        )
        return self._standby.open(address, setup)

    @handles(failover.ReadJournalStatus)
    def read_journal_status(self) -> failover.JournalStatus:
        return self._standby.status()

    @handles(failover.WriteJournalHead)
    def write_journal_head(self, head: failover.JournalHead, sync: bool) -> None:
        self._standby.journal.write_head(head, sync)

    # Other agents on the same host

    @handles(rpc.InheritFiles)
    def inherit_files(self, agents: list[str], seconds: float) -> bool:
        logger.debug("taking over the files of the agents %s", agents)
        return cleanup.inherit_files(self._folder, agents, seconds)

    @handles(rpc.StopAgents)
    def stop_agents(self, agents: list[str]) -> None:
        cleanup.stop_agents(agents)

    @handles(rpc.RemoveAgentFolders)
    def remove_agent_folders(self, agents: list[str]) -> None:
        logger.debug("removing the folders of the agents %s", agents)
        cleanup.remove_agent_folders(agents)

    @handles(rpc.CleanHost)
    def clean_host(self, spared: list[str], unfetched: Sequence[str] = ()) -> rpc.CleanResult:
        result = cleanup.clean_host(self._folder, spared, unfetched)
        logger.info("removed %(removed)d agents' folders and %(bytes)d bytes", result)
        return result

    def _script_handlers(self) -> ScriptHandlers:
        from .script_handlers import ScriptHandlers  # only a script's agent needs to load this

        with self._scripts_lock:
            self._scripts = self._scripts or ScriptHandlers(
                self._folder, self._tasks, self._key_for
            )
            return self._scripts

    def _environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the login shell's variables, overridden by those that the run sets."""
        return {**(self._login or login.current()).variables, **variables}

    def _key_for(self, purpose: str) -> str:
        return derive_key(self._key, purpose)

    def _path(self, name: str) -> Path:
        return files.safe_join(self._folder, name)


def _blob_store() -> BlobStore:
    return BlobStore(blob_store_folder())


def _is_importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False
