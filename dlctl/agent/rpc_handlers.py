"""What the launcher can ask of an agent: one public method for each call."""

from __future__ import annotations

import importlib.util
import platform
import shutil
import socket
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from ..protocol import checkpoint_layout, file_tree, files
from ..protocol.frames import JsonObject
from ..protocol.paths import CHECKPOINTS, CODE, blob_store_folder
from . import cleanup, network
from .gpu_locks import GpuLocks
from .probe import hardware, login, nvidia_smi, packages
from .storage import build_cache, python_env, script_workdir
from .storage.blob_store import KEEP_SECONDS, BlobStore
from .tasks.manager import TaskManager

_DIALS_AT_ONCE = 64


class RpcHandlers:
    """A call returns JSON values or bytes. Paths are relative to the agent's folder."""

    def __init__(self, folder: Path, tasks: TaskManager) -> None:
        self._folder = folder
        self._tasks = tasks
        self._login: login.Login | None = None
        self._uuids: dict[str, str] = {}
        self._claims = GpuLocks()
        self._beacon: network.Beacon | None = None
        self._listeners: dict[str, socket.socket] = {}
        self._workplace = script_workdir.ScriptWorkdir(folder)
        self._shelf = build_cache.BuildCache()
        self._shelved: dict[str, Path] = {}
        self._interpreter = python_env.PythonEnv(self._shelf)

    def probe(
        self, libraries: list[str], variables: dict[str, str], hidden: list[str], logs_in: bool
    ) -> JsonObject:
        """With `logs_in`, this and all later calls use the environment of the user's login."""
        self._tasks.mask.add_secrets(variables[name] for name in hidden if name in variables)
        self._login = self._login or (login.read() if logs_in else login.current())
        environment = self._environment(variables)
        self._interpreter.see_packages(self._login.path, environment)
        versions = packages.installed()
        report = nvidia_smi.query(environment)
        build = hardware.build_for(report)
        if build and build.cuda:
            build = build._replace(nccl=versions.get(f"nvidia-nccl-cu{build.cuda.split('.')[0]}"))
        resources = hardware.resources_with(report, build)
        self._uuids = resources["uuids"]
        claimed = [
            name for name, uuid in self._uuids.items() if self._claims.is_held_elsewhere(uuid)
        ]
        return {
            "python": self._interpreter.path,
            "python_version": platform.python_version(),
            "missing": [name for name in libraries if not _is_installed(name)],
            "packages": {k: v for k, v in versions.items() if k not in self._interpreter.hidden},
            "hidden_packages": self._interpreter.hidden,
            "markers": python_env.markers(),
            "disk_bytes": shutil.disk_usage(self._folder).free,
            "torch": build and build.version,
            "torch_build": build and build._asdict(),
            "nvidia": report.to_json(),
            "resources": resources | {"claimed": claimed},
            "login_error": self._login.error,
            "network": network.describe(),
            "folder": str(self._folder),
        }

    def clock(self, wall: bool = False) -> float:
        return time.time() if wall else time.monotonic()

    def shelve(self, tree: str) -> list[str]:
        """Like check_out, into a folder that later runs use too, with its compiled files."""

        def check_out(empty: Path) -> None:
            if missing := _store().check_out(tree, empty):
                raise LookupError(missing)

        try:
            self._shelved[tree] = self._shelf.take(f"code-{tree[:16]}", check_out)
        except LookupError as lack:
            return lack.args[0]
        return []

    def install(self, order: JsonObject, pip: str | None, variables: dict[str, str]) -> None:
        project, shipped_pip = self._folder / CODE, self._shelved.get(pip or "")
        try:
            self._interpreter.extend(order, project, shipped_pip, self._environment(variables))
        except RuntimeError as error:
            raise RuntimeError(self._tasks.mask(str(error))) from None

    def install_progress(self) -> str:
        return self._tasks.mask(self._interpreter.said[-1]) if self._interpreter.said else ""

    def check_out(self, tree: str, destination: str, read_only: bool) -> list[str]:
        return _store().check_out(tree, self._path(destination), read_only)

    def unpack(self, pack: str, contents: list[tuple[str, int]]) -> None:
        _store().unpack(self._path(pack), contents)

    def write_chunk(self, path: str, offset: int, blob: bytes) -> None:
        files.write_chunk(self._path(path), offset, zlib.decompress(blob))

    def read_chunk(self, path: str, offset: int, size: int) -> bytes:
        return files.read_chunk(self._path(path), offset, size)

    def list_files(self, folder: str) -> dict[str, tuple[int, str]]:
        return files.list_files(self._path(folder))

    def discard(self, folder: str) -> None:
        shutil.rmtree(self._path(folder), ignore_errors=True)

    def open_beacon(self, address: str, token: str) -> tuple[str, int]:
        self.close_beacon()
        self._beacon = network.Beacon(network.listen(address, 0), token)
        return self._beacon.address, self._beacon.port

    def close_beacon(self) -> None:
        if self._beacon:
            self._beacon.close()

    def reach(self, beacons: list[tuple[str, int, str]], seconds: float) -> list[str | None]:
        # Not concurrent.futures, whose import of logging every run would wait for.
        reasons: list[str | None] = [None] * len(beacons)

        def dial(first: int) -> None:
            for number in range(first, len(beacons), _DIALS_AT_ONCE):
                reasons[number] = network.reach(beacons[number], seconds)

        threads = [threading.Thread(target=dial, args=[n]) for n in range(_DIALS_AT_ONCE)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads[: len(beacons)]:
                step(thread)
        return reasons

    def measure_link(self, beacon: tuple[str, int, str], seconds: float) -> float:
        return network.bytes_per_second(beacon, seconds)

    def reserve_port(self, task: str, address: str, port: int) -> int:
        """Hold a port for the task's next start, so that no one can take it in between."""
        if held := self._listeners.pop(task, None):
            held.close()
        self._listeners[task] = network.listen(address, port)
        return self._listeners[task].getsockname()[1]

    def release_ports(self, tasks: list[str]) -> None:
        """For a script, which binds them itself."""
        for task in self._listeners.keys() & tasks:
            self._listeners.pop(task).close()

    def open_workplace(self, work_name: str, is_copy: bool) -> bool:
        cleanup.free_work_paths([work_name])
        return self._workplace.open(work_name, is_copy)

    def lacking_outputs(self, wanted: JsonObject, removed: list[str]) -> list[str]:
        return self._workplace.lacking(file_tree.parse(wanted), removed)

    def receive_outputs(self, pack: str, contents: list[tuple[str, int]]) -> None:
        self._workplace.receive(self._path(pack), contents)

    def replace_outputs(
        self, paths: list[str], wanted: JsonObject, removed: list[str], keep_own: bool
    ) -> None:
        self._workplace.replace_outputs(paths, file_tree.parse(wanted), removed, keep_own)

    def begin_work(self, paths: list[str], attempt: JsonObject) -> None:
        self._workplace.begin(paths, attempt)

    def list_written(self, paths: list[str], most_bytes: int, generation: int) -> JsonObject | None:
        return self._workplace.written(paths, most_bytes, generation)

    def claim_gpus(self, devices: list[str]) -> list[str]:
        """Returns those that another run holds."""
        return [device for device in devices if not self._claims.acquire(self._uuids[device])]

    def warm_up(self, library: str, modules: list[str], variables: dict[str, str]) -> None:
        environment = self._interpreter.task_variables(self._environment(variables))
        self._tasks.warm_up(self._interpreter.path, self._shelved[library], modules, environment)

    def start_task(self, task: str, generation: int, **request: Any) -> None:
        label = {"task": task, "generation": generation}
        self._tasks.start(label, request, self._listeners.pop(task, None))

    def tell_tasks(self, word: str, up_to: int) -> None:
        for task in self._tasks.named(None, up_to):
            task.tell(word)

    def kill_tasks(self, up_to: int | None = None, names: list[str] | None = None) -> None:
        """`up_to` is a generation, as a call may come late."""
        self._tasks.end(self._tasks.named(names, up_to))

    def stack_of(self, task: str) -> str:
        return "".join(map(self._tasks.stack_of, self._tasks.named([task])))

    def list_checkpoints(self) -> checkpoint_layout.CheckpointListing:
        return checkpoint_layout.list_parts(self._folder / CHECKPOINTS)

    def check_part(self, checkpoint: str, part: str) -> str | None:
        """A damaged one is removed, to make room for a sound copy."""
        place = (self._folder / CHECKPOINTS, checkpoint, part)
        if damage := checkpoint_layout.find_damage(*place):
            checkpoint_layout.manifest_file(*place).unlink(missing_ok=True)
            checkpoint_layout.data_file(*place).unlink(missing_ok=True)
        return damage

    def label_part(self, checkpoint: str, part: str, label: JsonObject) -> None:
        checkpoint_layout.write_manifest(
            checkpoint_layout.manifest_file(self._folder / CHECKPOINTS, checkpoint, part), label
        )

    def remove_checkpoints(self, names: list[str]) -> None:
        checkpoint_layout.remove(self._folder / CHECKPOINTS, names)

    def inherit(self, agents: list[str], seconds: float) -> bool:
        return cleanup.inherit(self._folder, agents, seconds)

    def dismiss(self, agents: list[str]) -> None:
        cleanup.dismiss(agents)

    def forget(self, agents: list[str]) -> None:
        cleanup.forget(agents)

    def clean(self, spared: list[str]) -> JsonObject:
        return cleanup.clean(self._folder, spared)

    def close(self) -> None:
        self._interpreter.close()
        self._tasks.close()
        for place in build_cache.unused(KEEP_SECONDS):
            shutil.rmtree(place, ignore_errors=True)
        if blob_store_folder().exists():
            _store().prune()

    def _environment(self, variables: dict[str, str]) -> dict[str, str]:
        """The login's variables, under those that the run sets."""
        return (self._login or login.current()).variables | variables

    def _path(self, name: str) -> Path:
        return files.safe_join(self._folder, name)


def _store() -> BlobStore:
    return BlobStore(blob_store_folder())


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False
