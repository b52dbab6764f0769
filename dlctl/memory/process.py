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

from dlctl.agent.tasks.warm_client import ForkedProcess, WarmClient
from dlctl.errors import DlctlError, error_from_record
from dlctl.memory.messages import ErrorReply, Reply, Request, decode_reply, encode
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.run.script import AnyConfig

# The working directory is removed from sys.path, or a user's random.py would hide Python's.
_PATH_CODE = "sys.path[:] = [*filter(None, sys.path), sys.argv[1]]"
_START_CODE = f"import sys; {_PATH_CODE}; del sys.argv[1]; from {{}} import main; main()"
_LIBRARY = Path(__file__).parents[2]
# These are the slow ones of the modules that the process imports before it tracks its inputs.
_WARM_MODULES = ("torch._dynamo", "dlctl.memory.analysis.estimator", "dlctl.spec.run.preload")
_OUTPUT_TAIL_BYTES = 2000

logger = logging.getLogger(__name__)


def tracing_environment(config: AnyConfig) -> dict[str, str]:
    """Return the variables that the run's tasks would have on this machine."""
    localhost = config.cluster.host_settings().get(LOCALHOST)
    variables = config.environment.resolve_variables()
    return {**os.environ, **variables, **(localhost.variables if localhost else {})}


def warm_tracer(config: AnyConfig, environment: Mapping[str, str]) -> WarmClient:
    """Return the warm parent from which this run's tracing process may be forked."""
    secrets = config.environment.forward
    if path := environment.get("PYTHONPATH"):  # The parent has another working directory.
        absolute = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        environment = {**environment, "PYTHONPATH": absolute}
    return WarmClient(sys.executable, _PATH_CODE, _LIBRARY, _WARM_MODULES, environment, secrets)


class TracingProcess:
    """A process that runs the `main` of the module `entry`. It starts when it is first needed.

    It is forked from `warm`, if that parent is running.
    """

    def __init__(
        self,
        entry: str,
        project: Path,
        environment: Mapping[str, str],
        warm: WarmClient | None = None,
    ) -> None:
        self._warm = warm
        self._entry, self._project, self._environment = entry, project, environment
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | ForkedProcess | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.closed = False

    def send(self, request: Request) -> Reply:
        process = self.start()
        line = b""
        with contextlib.suppress(OSError, ValueError):
            self._requests.write(encode(request).encode())
            self._requests.flush()
            line = self._replies.readline()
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
                if process.poll() is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                for pipe in self._requests, self._replies:
                    with contextlib.suppress(OSError):
                        pipe.close()
                process.wait()
            self._output.close()

    def start(self) -> subprocess.Popen[bytes] | ForkedProcess:
        with self._lock:
            if self.closed:
                raise DlctlError("the memory check was stopped")
            if self._process is None:
                (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
                self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
                try:
                    self._process = self._spawn(stdin, stdout)
                finally:
                    os.close(stdin)
                    os.close(stdout)
                logger.debug("started the tracing process, pid %d", self._process.pid)
            return self._process

    def _spawn(self, stdin: int, stdout: int) -> subprocess.Popen[bytes] | ForkedProcess:
        project, streams = str(self._project), [stdin, stdout, self._output.fileno()]
        if self._warm and (forked := self._warm.fork(f"{self._entry}:main", [project], streams, 0)):
            return forked
        return subprocess.Popen(
            [sys.executable, "-c", _START_CODE.format(self._entry), _LIBRARY, project],
            stdin=stdin,
            stdout=stdout,
            stderr=self._output,
            env=self._environment,
            start_new_session=True,
        )

    def _exit_error(self, process: subprocess.Popen[bytes] | ForkedProcess) -> DlctlError:
        code = process.wait()
        with self._lock:
            if self.closed:
                return DlctlError("the memory check was stopped")
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            output_tail = self._output.read().decode(errors="replace").strip()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        hint = "this machine may have run out of memory" if code == -signal.SIGKILL else ""
        return DlctlError(f"the process that traces the model {how}", hint, traceback=output_tail)
