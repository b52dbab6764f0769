"""The task that runs one rank of a user's script, which knows nothing about dlctl.

The wrapper starts the script as a child process, sends heartbeats for it, turns its traceback into
a failure event, and probes the next host so that a network partition is noticed.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ...protocol.events import PEER_LOSS_PATTERN, FailureEvent
from ...protocol.paths import CODE
from ...protocol.task_context import TaskContext
from ...protocol.task_specs import ScriptTaskSpec
from .. import network
from ..probe.nvidia_smi import narrow_visible
from ..socket_interface import interface_defaults

GRACE_SECONDS = 30
"""The time between SIGTERM and SIGKILL, which is the same as under torchrun."""
_HEARTBEAT_SECONDS = 0.25
_PROBE_SECONDS = 1.0
_STDERR_TAIL_BYTES = 1 << 16
_MAX_MESSAGE_LINES = 20
"""A traceback with more lines than this after it did not end the script."""
_RANK_PREFIX = re.compile(r"(?m)^\[rank\d+\]: ?")
_TRACEBACK = re.compile(
    r'(?m)^(?:Traceback \(most recent call last\):\n)?(?:  File ".*\n(?: .*\n)*)+(\S.*)'
)
_DISTRIBUTED_ERROR = re.compile(r"torch\.distributed\.Dist\w*Error|dlctl\.errors\.LostPeerError")


def run_script(context: TaskContext[ScriptTaskSpec]) -> None:
    """The entry point of a script's task."""
    ScriptWrapper(context).run()


class ScriptWrapper:
    """Starts a user's script, and reports to the agent on the script's behalf."""

    def __init__(self, context: TaskContext[ScriptTaskSpec]) -> None:
        self._context, self._spec = context, context.spec
        self._project = (context.folder / CODE).resolve()
        self._script = subprocess.Popen(
            [sys.executable, *self._spec["command"]],
            cwd=self._project,
            env=_script_environment(context) | {"PWD": str(self._project)},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self._stderr_tail = b""
        self._is_halted = False
        self._stopped_since: float | None = None
        self._peer_last_seen = time.monotonic()

    def run(self) -> None:
        emit = self._context.emit
        emit({"type": "started", "pid": self._script.pid})
        emit({"type": "script", "activity": "running"})
        if self._context.listener:
            network.Beacon(self._context.listener, self._spec["token"])
        forwarder = threading.Thread(target=self._forward_stderr, daemon=True)
        forwarder.start()
        for loop in (self._handle_commands, self._send_heartbeats, self._probe_peer):
            threading.Thread(target=loop, daemon=True).start()
        code = self._wait_for_script()
        emit({"type": "script_ended"})
        forwarder.join(0.5)  # a child of the script may hold the pipe open
        if self._is_halted:
            code = code or -signal.SIGTERM
        elif code == 0:
            emit({"type": "script", "activity": "finished"})
        elif failure := self._describe_failure(code):
            emit(failure)
        emit({"type": "outcome", "code": code})
        os._exit(0)

    def _wait_for_script(self) -> int:
        while True:
            _, status = os.waitpid(self._script.pid, os.WUNTRACED | os.WCONTINUED)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                return os.waitstatus_to_exitcode(status)
            self._stopped_since = time.monotonic() if os.WIFSTOPPED(status) else None

    def _forward_stderr(self) -> None:
        assert self._script.stderr
        while data := os.read(self._script.stderr.fileno(), _STDERR_TAIL_BYTES):
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            while data:
                data = data[os.write(2, data) :]

    def _handle_commands(self) -> None:
        with contextlib.suppress(OSError):
            if "halt" in self._context.commands():
                self._is_halted = True
                self._context.emit({"type": "saving"})
                os.kill(self._script.pid, signal.SIGTERM)
                time.sleep(GRACE_SECONDS)
                os.kill(self._script.pid, signal.SIGKILL)

    def _send_heartbeats(self) -> None:
        """A script's waits cannot be seen, so `waited` is the time since the peer last answered."""
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                self._context.emit(
                    {
                        "type": "pulse",
                        "role": self._spec["role"],
                        "waited": max(0, now - self._peer_last_seen - _PROBE_SECONDS),
                        "frozen": now - (self._stopped_since or now),
                    }
                )
                time.sleep(_HEARTBEAT_SECONDS)

    def _probe_peer(self) -> None:
        peer, token = self._spec["neighbour"], self._spec["token"]
        while True:
            problem = network.why_unreachable((*peer, token), _PROBE_SECONDS) if peer else None
            # A refusal shows that the host is reachable: its task has ended, or has yet to start.
            if problem in (None, *network.REFUSALS):
                self._peer_last_seen = time.monotonic()
            time.sleep(_PROBE_SECONDS / 2)

    def _describe_failure(self, code: int) -> FailureEvent | None:
        """Build a failure event from the script's stderr. Returns None if a signal explains it."""
        stderr = _RANK_PREFIX.sub("", self._stderr_tail.decode(errors="replace"))
        stderr = stderr.replace(f"{self._project}/", "")
        traceback = _fatal_traceback(stderr) if code > 0 else None
        message = traceback[1] if traceback else f"exit code {code}"
        evidence = message if traceback else "\n".join(stderr.strip().splitlines()[-5:])
        is_secondary = bool(PEER_LOSS_PATTERN.search(evidence) or _DISTRIBUTED_ERROR.match(message))
        if code < 0 and not (is_secondary and code == -signal.SIGABRT):
            return None
        later_lines = _meaningful_lines(stderr[traceback.end() if traceback else 0 :])
        return {
            "type": "failure",
            "error": {
                "kind": "TrainingError",
                "exit_code": 1,
                "message": message[:500],
                "hints": [f"its last output: {later_lines[-1][:500]}"] if later_lines else [],
                "task": None,
                "host": None,
                "traceback": f"{traceback[0]}\n" if traceback else None,
                "others": [],
            },
            "place": f"in {self._spec['name']}",
            "is_script": True,
            "echo": is_secondary,
            "certain": False,
            "lacks_file": True,
            "committed": None,
        }


def _fatal_traceback(stderr: str) -> re.Match[str] | None:
    """Find the traceback that ended the script: not one that it survived or that Python ignored."""
    found = [
        each
        for each in _TRACEBACK.finditer(stderr)
        if not stderr[: each.start()].rstrip().rpartition("\n")[2].startswith("Exception ignored")
    ]
    is_fatal = found and len(_meaningful_lines(stderr[found[-1].end() :])) <= _MAX_MESSAGE_LINES
    return found[-1] if is_fatal else None


def _meaningful_lines(text: str) -> list[str]:
    """Return the lines that are neither separators nor the warnings that torch prints at exit."""
    lines = (line.strip(" |+") for line in text.splitlines())
    return [line for line in lines if re.search(r"\w", line) and not line.startswith("[W")]


def _script_environment(context: TaskContext[ScriptTaskSpec]) -> dict[str, str]:
    spec, variables = context.spec, dict(os.environ)
    defaults = {"TORCHELASTIC_ERROR_FILE": str(context.folder / f"error-{os.getpid()}.json")}
    defaults |= interface_defaults(spec["address"])
    if spec["gpus"] is not None:
        variables["CUDA_VISIBLE_DEVICES"] = narrow_visible(variables, spec["gpus"])
    library = Path(__file__).parents[3]  # the folder above dlctl/, so the script can import it
    paths = [variables.get("PYTHONPATH"), str(library)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return defaults | spec["defaults"] | variables
