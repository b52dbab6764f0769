"""This module starts the tracing process and sends requests to it.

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
from pathlib import Path

from dlctl.errors import DlctlError, SettingError, error_from_record
from dlctl.memory.estimate_cache import EstimateCache
from dlctl.memory.messages import (
    CheckRequest,
    ErrorReply,
    Estimate,
    EstimateReply,
    EstimateRequest,
    Reply,
    Request,
    StepMode,
    decode_reply,
    encode,
)
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.load.run_file import RunFile

# The working directory is removed from sys.path, or a user's random.py would hide Python's.
_START_CODE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "from dlctl.memory.analysis.entry import main; main()"
)
_OUTPUT_TAIL_BYTES = 2000

logger = logging.getLogger(__name__)


class EstimatorClient:
    """The launcher's connection to a tracing process on this machine.

    Importing torch is slow, so the process starts at once unless the cache has an entry.
    """

    def __init__(self, run: RunFile, mode: StepMode, *, will_trace: bool = True) -> None:
        """Without `will_trace`, the process only checks arguments and runs no project file."""
        self._project, self._config, self._will_trace = run.project, run.config, will_trace
        self._is_checked = mode != "training"
        localhost = run.config.cluster.host_settings().get(LOCALHOST)
        self._environment = {
            **os.environ,
            **run.config.environment.resolve_variables(),
            **(localhost.variables if localhost else {}),
        }
        self._cache = EstimateCache(run, mode, self._environment)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.closed = False
        self._failure: DlctlError | None = None
        if not (will_trace and self._cache.has_entry):
            self._ensure_started()

    def check_arguments(self) -> bool:
        """Raise a SettingError if a factory has a wrong argument.

        Returns False if the check could not be made.
        """
        # An estimate is cached only after the same settings and files have passed the check.
        if self._is_checked or (self._will_trace and self._cache.has_entry):
            return True
        self._is_checked = True
        try:
            self._send(CheckRequest(config=self._config.to_yaml(), will_trace=self._will_trace))
        except SettingError:
            raise
        except DlctlError as error:
            self._failure = error  # the process has ended, which the memory check will report
        return self._failure is None

    def estimate(self, request: EstimateRequest) -> Estimate:
        """Return the cached estimate, or else wait for the process to make one."""
        if cached := self._cache.find(request):
            logger.debug("using a cached memory estimate")
            return cached
        self.check_arguments()
        if self._failure:
            raise self._failure
        reply = self._send(request)
        assert isinstance(reply, EstimateReply)
        self._cache.save(request, reply)
        return reply.estimate

    def _send(self, request: Request) -> Reply:
        process = self._ensure_started()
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

    def _ensure_started(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self.closed:
                raise DlctlError("the memory check was stopped")
            if self._process is None:
                package_parent = Path(__file__).parents[2]
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START_CODE, str(self._project), str(package_parent)],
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
