"""The launcher's end of the tracing process, which keeps torch and user code out of it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from dlctl.errors import DlctlError, SettingError, error_from_record
from dlctl.memory.estimate_cache import EstimateCache
from dlctl.memory.messages import Estimate, EstimateRequest, StepMode
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.load.run_file import RunFile

# The working directory is left off sys.path, where a user's random.py would hide Python's.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "from dlctl.memory.analysis.entry import main; main()"
)
_LAST_WORDS_BYTES = 2000


class EstimatorClient:
    """Starts torch at once, unless a stored estimate is likely to do."""

    def __init__(self, run: RunFile, mode: StepMode, *, traces: bool = True) -> None:
        """Without `traces`, it only checks arguments, and runs none of the project's files."""
        self._project, self._config, self._traces = run.project, run.config, traces
        self._is_checked = mode != "training"
        here = run.config.cluster.host_settings().get(LOCALHOST)
        self._environment = {
            **os.environ,
            **run.config.environment.resolve_variables(),
            **(here.variables if here else {}),
        }
        self._store = EstimateCache(run, mode, self._environment)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.closed = False
        self._failure: DlctlError | None = None
        if not (traces and self._store.has_entry):
            self._started()

    def check_arguments(self) -> bool:
        """Raise a SettingError if a factory has a wrong argument. Returns whether it could tell."""
        # An estimate is stored only once the same settings and files have passed.
        if self._is_checked or (self._traces and self._store.has_entry):
            return True
        self._is_checked = True
        try:
            self._ask(json.dumps({"check": self._config.to_yaml(), "traces": self._traces}))
        except SettingError:
            raise
        except DlctlError as error:
            self._failure = error  # the process has ended, which the memory check will report
        return self._failure is None

    def estimate(self, question: EstimateRequest) -> Estimate:
        if stored := self._store.find(question):
            return stored
        self.check_arguments()
        if self._failure:
            raise self._failure
        reply = self._ask(question.model_dump_json())
        self._store.save(question, reply)
        return Estimate.model_validate(reply["estimate"])

    def _ask(self, request: str) -> dict[str, Any]:
        process = self._started()
        assert process.stdin and process.stdout
        line = b""
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        if not line.endswith(b"\n"):
            raise self._death(process)
        reply = json.loads(line)
        if "error" in reply:
            raise error_from_record(reply["error"])
        return reply

    def close(self) -> None:
        with self._lock:
            self.closed = True
            process, self._process = self._process, None
            if process:
                if process.returncode is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(OSError), process:
                    pass  # closes its pipes, and waits for it
            self._output.close()

    def _started(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self.closed:
                raise DlctlError("the memory check was stopped")
            if self._process is None:
                home = Path(__file__).parents[2]
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(self._project), str(home)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._output,
                    env=self._environment,
                    start_new_session=True,
                )
            return self._process

    def _death(self, process: subprocess.Popen[bytes]) -> DlctlError:
        code = process.wait()
        with self._lock:
            if self.closed:
                return DlctlError("the memory check was stopped")
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            last_words = self._output.read().decode(errors="replace").strip()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        hint = "this machine may have run out of memory" if code == -signal.SIGKILL else ""
        return DlctlError(f"the process that traces the model {how}", hint, traceback=last_words)
