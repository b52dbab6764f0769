"""This module starts a tracing process and exchanges messages with it.

Tracing in a subprocess keeps torch and the user's code out of the launcher.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from dlctl.errors import DlctlError, error_from_record
from dlctl.memory.messages import ErrorReply, Reply, Request, decode_reply, encode
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.run.script import AnyConfig

# The working directory is removed from sys.path, or a user's random.py would hide Python's.
_START_CODE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; from {} import main; main()"
)
_OUTPUT_TAIL_BYTES = 2000

logger = logging.getLogger(__name__)


def tracing_environment(config: AnyConfig) -> dict[str, str]:
    """Return the variables that the run's tasks would have on this machine."""
    localhost = config.cluster.host_settings().get(LOCALHOST)
    variables = config.environment.resolve_variables()
    return {**os.environ, **variables, **(localhost.variables if localhost else {})}


class TracingProcess:
    """A process that runs the `main` of the module `entry`. It starts when it is first needed."""

    def __init__(self, entry: str, project: Path, environment: Mapping[str, str]) -> None:
        self._entry, self._project, self._environment = entry, project, environment
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.closed = False

    def send(self, request: Request) -> Reply:
        process = self.start()
        assert process.stdin and process.stdout
        line = b""
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(encode(request).encode())
            process.stdin.flush()
            line = process.stdout.readline()
        if not line.endswith(b"\n"):
            raise self._exit_error(process)
        reply = decode_reply(line)
        if isinstance(reply, ErrorReply):
            raise error_from_record(reply.error)
        return reply

    def close(self) -> None:
        """Kill the process and its children. Any thread may call this."""
        with self._lock:
            self.closed = True
            process, self._process = self._process, None
            if process:
                if process.returncode is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(OSError), process:
                    pass  # leaving the block closes the pipes and waits for the process
            self._output.close()

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self.closed:
                raise DlctlError("the memory check was stopped")
            if self._process is None:
                code, package_parent = _START_CODE.format(self._entry), Path(__file__).parents[2]
                self._process = subprocess.Popen(
                    [sys.executable, "-c", code, str(self._project), str(package_parent)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._output,
                    env=self._environment,
                    start_new_session=True,
                )
                logger.debug("started the tracing process, pid %d", self._process.pid)
            return self._process

    def _exit_error(self, process: subprocess.Popen[bytes]) -> DlctlError:
        code = process.wait()
        with self._lock:
            if self.closed:
                return DlctlError("the memory check was stopped")
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            output_tail = self._output.read().decode(errors="replace").strip()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        hint = "this machine may have run out of memory" if code == -signal.SIGKILL else ""
        return DlctlError(f"the process that traces the model {how}", hint, traceback=output_tail)
