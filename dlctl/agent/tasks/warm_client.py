"""Starts, uses, lists and ends the warm parents that `--keep-warm` leaves on a machine."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.frames import encode_frame, read_frame
from ...protocol.paths import LOCK, SOCKET, WARM_EXPIRY, warm_folder
from ..cleanup import is_running
from ..probe.hardware import machine_id
from .warm_parent import expiry_of

if TYPE_CHECKING:
    from ...protocol.forkserver_messages import WarmRequest

_START_CODE = (
    "import os, sys; os.fork() and os._exit(0); {}; "
    "from dlctl.agent.tasks.warm_parent import main; main(*map(int, sys.argv[2:4]), sys.argv[4:])"
)
# These differ from one login or command to the next, and no library reads them as it is imported.
_PER_LOGIN = re.compile(r"SSH_\w+|XDG_SESSION_\w+|KRB5CCNAME|_|OLDPWD|PWD|SHLVL")
_READ_AT_IMPORT = re.compile(
    r"HF_HUB_DISABLE_|(?!.*(TOKEN|KEY|SECRET|PASSWORD)$)((PATH|HOME|TMPDIR|TZ|LANG|LANGUAGE)$"
    r"|LC_|LD_|PYTHON|MALLOC_|GLIBC_|XDG_|(PY)?TORCH|ATEN_|CUDA_|NVIDIA_|G?OMP_|KMP_|MKL_"
    r"|OPENBLAS_|(ONE)?DNNL?_|NPY_|ARROW_|TQDM_|HF_|TRANSFORMERS_)"
)
_END_SECONDS = 3


class ForkedProcess:
    """A warm parent's child. It has the few members of `subprocess.Popen` that dlctl uses."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._waiter = threading.Thread(target=self._read_code, args=(connection,), daemon=True)
        self._waiter.start()

    def wait(self, timeout: float | None = None) -> int:
        self._waiter.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a forked process", timeout or 0)
        return self.returncode

    def poll(self) -> int | None:
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _read_code(self, connection: socket.socket) -> None:
        with connection:
            try:
                self.returncode = read_frame(connection.recv)[0]["code"]
            except (EOFError, OSError):  # The parent has been killed, and the code is lost.
                self.returncode = 1


class WarmClient:
    """A handle on the one warm parent that is fit to stand in for a new Python process.

    That process would run `python` with this environment, and then `path_code`, which puts
    `library` (as `sys.argv[1]`) on its path. All of this is in the name of the parent's folder, so
    a run with other variables never gets it. Only `secret_names` are kept from the parent.
    """

    def __init__(
        self,
        python: str,
        path_code: str,
        library: Path,
        modules: Sequence[str],
        environment: Mapping[str, str],
        secret_names: Collection[str],
    ) -> None:
        self._own_variables = {
            name: value
            for name, value in environment.items()
            if _PER_LOGIN.fullmatch(name)
            or (name in secret_names and not _READ_AT_IMPORT.match(name))
        }
        self._variables = {n: v for n, v in environment.items() if n not in self._own_variables}
        self._command = [python, "-u", "-c", _START_CODE.format(path_code), str(library)]
        self._modules = list(modules)
        identity = [self._command, self._modules, self._variables, _inherited_state()]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self._folder = warm_folder() / f"{_machine_prefix()}{digest[:24]}"

    @property
    def is_running(self) -> bool:
        return is_running(self._folder)

    def keep(self, seconds: float) -> None:
        """Have the parent stay for at least this long from now, and start it if there is none."""
        if sys.platform != "linux":  # macOS's system libraries do not survive a fork
            return
        with contextlib.suppress(OSError):  # A run that cannot keep warm still works.
            warm_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            expiry = max(expiry_of(self._folder), time.time() + seconds)
            # The time is set before the rename, or the parent could find that it has expired.
            (new := self._folder / f"{WARM_EXPIRY}.{os.urandom(4).hex()}").touch()
            os.utime(new, (expiry, expiry))
            new.replace(self._folder / WARM_EXPIRY)
            with (self._folder / LOCK).open("a") as lock, socket.socket(socket.AF_UNIX) as listener:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (self._folder / SOCKET).unlink(missing_ok=True)
                with _socket_path(self._folder) as path:
                    listener.bind(path)
                listener.listen()
                descriptors = [listener.fileno(), lock.fileno()]
                subprocess.run(
                    [*self._command, *map(str, descriptors), *self._modules],
                    cwd=self._folder,
                    env=self._variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )

    def fork(
        self, entry: str, arguments: list[str], streams: Sequence[int], keep_seconds: float
    ) -> ForkedProcess | None:
        """Call `entry` in a child that has `streams` as stdin, stdout and stderr.

        This waits while the parent imports. It returns None if there is no parent to be had.
        """
        request: WarmRequest = {
            "entry": entry,
            "arguments": arguments,
            "folder": os.getcwd(),
            "variables": self._own_variables,
        }
        # A parent that finds a library changed retires at the first request.
        for _ in range(2 if keep_seconds else 1):
            if keep_seconds:
                self.keep(keep_seconds)
            connection = socket.socket(socket.AF_UNIX)
            try:
                with _socket_path(self._folder) as path:
                    connection.connect(path)
                pid = read_frame(connection.recv)[0]["pid"]
                socket.send_fds(connection, [b"."], streams)
                connection.sendall(encode_frame(request))
            except (EOFError, OSError):
                connection.close()
            else:
                return ForkedProcess(connection, pid)
        return None


def seconds_left() -> list[float]:
    """Return for how long each of this machine's warm parents will stay."""
    folders = filter(is_running, warm_folder().glob(f"{_machine_prefix()}*"))
    return sorted(max(0, expiry_of(folder) - time.time()) for folder in folders)


def end_all() -> int:
    """End this machine's warm parents, and return their number. Their children run on."""
    folders = list(warm_folder().glob(f"{_machine_prefix()}*"))
    running = list(filter(is_running, folders))
    for folder in running:
        (folder / WARM_EXPIRY).unlink(missing_ok=True)
    deadline = time.monotonic() + _END_SECONDS
    while any(map(is_running, running)) and time.monotonic() < deadline:
        time.sleep(0.02)
    # The others are from before a reboot, or belong to machines that share this home folder.
    for folder in warm_folder().glob("*"):
        if folder in folders or expiry_of(folder) < time.time():
            shutil.rmtree(folder, ignore_errors=True)
    return len(running)


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[str]:
    """Yield a short path to the parent's socket, as a socket's path may have only 100 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def _machine_prefix() -> str:
    return f"{hashlib.sha256(machine_id().encode()).hexdigest()[:8]}-"


def _inherited_state() -> list[object]:
    """Return what a child gets from its parent, besides variables, that may differ by login."""
    if sys.platform != "linux":
        return []
    status = Path("/proc/self/status").read_text().splitlines()
    kept = [line for line in status if line.startswith(("Umask", "Groups", "Cpus_allowed"))]
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "uts")]
    limits = [resource.getrlimit(n) for name, n in vars(resource).items() if "RLIMIT_" in name]
    return [kept, namespaces, limits, os.nice(0)]
