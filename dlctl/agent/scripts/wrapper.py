"""The task that runs one rank of a user's script, which knows nothing about dlctl.

The wrapper starts the script as a child process, sends heartbeats and metrics for it, turns its
traceback into a failure event, and probes the next host so that a network partition is noticed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...protocol.keyed_socket import derive_key
from ...protocol.paths import CODE
from ...protocol.stack_dumps import stack_file
from ...protocol.task_context import TaskContext
from ...protocol.task_events import HeartbeatMessage, MetricsEvent
from ...protocol.task_specs import ScriptTaskSpec
from .. import network
from ..probe.nvidia_smi import narrow_visible
from ..socket_interface import interface_defaults
from .activity import ActivityMonitor
from .failure import describe_failure, describe_failure_to_start
from .metrics_file import MetricsFile

GRACE_SECONDS = 30
"""The time between the signal to stop and SIGKILL, which is the same as under torchrun."""
_HEARTBEAT_SECONDS = 0.25
_REPORT_SECONDS = 0.5
_PROBE_SECONDS = 1.0
_HALT_SECONDS = 5
_STDERR_TAIL_BYTES = 1 << 16
_SIGNALS = {"halt": signal.SIGTERM, "interrupt": signal.SIGINT}


def run_script(context: TaskContext[ScriptTaskSpec]) -> None:
    """The entry point of a script's task."""
    try:
        wrapper = ScriptWrapper(context)
    except OSError as error:
        context.emit(describe_failure_to_start(context.spec["name"], error))
        os._exit(1)
    wrapper.run()


class ScriptWrapper:
    """Starts a user's script, and reports to the agent on the script's behalf."""

    def __init__(self, context: TaskContext[ScriptTaskSpec]) -> None:
        self._context, self._spec = context, context.spec
        self._beacon_key = derive_key(context.key, context.spec["token"])
        self._project = (context.folder / CODE).resolve()
        self._metrics = MetricsFile(context.folder / f"metrics-{os.getpid()}.jsonl")
        self._activity = ActivityMonitor(self._warn)
        # The script shares this process's group. It gets the default handlers, even under nohup.
        self._is_in_slurm_step = callable(signal.getsignal(signal.SIGTERM))
        self._has_slurm_signalled = False
        self._is_halted = threading.Event()
        for number in _SIGNALS.values():
            signal.signal(number, self._on_signal)
        self._script = self._start_script()
        self._stderr_tail = b""
        self._halt: tuple[int, float] | None = None
        """The signal that the script was sent, and the end of its grace period."""
        self._stopped_since: float | None = None
        self._peer_last_seen = time.monotonic()
        self._has_ended = threading.Event()

    def run(self) -> None:
        emit = self._context.emit
        emit({"type": "started", "pid": self._script.pid})
        emit({"type": "script", "activity": "running"})
        if self._context.listener:
            network.open_beacon(self._context.listener, self._beacon_key)
        forwarder, reporter = _start(self._forward_stderr), _start(self._report_metrics)
        reader = _start(self._activity.read_reports)
        for loop in (self._handle_commands, self._send_heartbeats, self._probe_peer):
            _start(loop)
        code = self._wait_for_script()
        emit({"type": "script_ended"})
        if self._has_slurm_signalled:  # The job is ending, so the script's exit is no result.
            self._is_halted.wait(_HALT_SECONDS)
        # A child holds the pipe open while it runs. After a signal, it may be the one that saves.
        forwarder.join(max(0.5, self._halt[1] - time.monotonic() if self._halt else 0))
        self._activity.finish()
        reader.join(1)
        self._has_ended.set()
        reporter.join()
        stderr = self._stderr_tail.decode(errors="replace").replace(f"{self._project}/", "")
        if self._halt:
            code = code or -self._halt[0]
        elif code == 0:
            emit({"type": "script", "activity": "finished"})
        elif failure := describe_failure(self._spec["name"], code, stderr):
            emit(failure)
        emit({"type": "outcome", "code": code})
        os._exit(0)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._is_in_slurm_step and not self._is_halted.is_set():
            self._has_slurm_signalled = True

    def _start_script(self) -> subprocess.Popen[bytes]:
        spec, variables = self._spec, _script_environment(self._context)
        variables |= {"PWD": str(self._project), "DLCTL_METRICS": str(self._metrics.path)}
        stacks = stack_file(self._context.folder, spec["task"])
        if spec["watch"]:
            variables |= self._activity.variables(variables["PYTHONPATH"], stacks)
        with self._activity.script_end as script_end:
            return subprocess.Popen(
                spec["command"] if spec["is_program"] else [sys.executable, *spec["command"]],
                cwd=self._project,
                env=variables,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[script_end.fileno()] if spec["watch"] else [],
            )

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
            if number := next(filter(None, map(_SIGNALS.get, self._context.commands())), None):
                self._halt = number, time.monotonic() + GRACE_SECONDS
                self._context.emit({"type": "saving"})
                self._is_halted.set()
                if not self._has_slurm_signalled:  # a second signal could interrupt its saving
                    for group in {os.getpgrp(), os.getpgid(self._script.pid)}:
                        os.killpg(group, number)
                time.sleep(GRACE_SECONDS)
                os.kill(self._script.pid, signal.SIGKILL)

    def _send_heartbeats(self) -> None:
        """Send the script's heartbeats. `waited` is the time since the next host last answered."""
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                heartbeat: HeartbeatMessage = {
                    "type": "pulse",
                    "role": self._spec["role"],
                    "waited": max(0, now - self._peer_last_seen - _PROBE_SECONDS),
                    "frozen": now - (self._stopped_since or now),
                }
                if self._spec["watch"]:
                    self._activity.add_to(heartbeat)
                self._context.emit(heartbeat)
                time.sleep(_HEARTBEAT_SECONDS)

    def _report_metrics(self) -> None:
        with contextlib.suppress(OSError):
            while not self._has_ended.wait(_REPORT_SECONDS):
                self._send_progress_and_metrics(self._metrics.read)
            self._send_progress_and_metrics(self._metrics.read_rest)
            for text in self._metrics.warnings():
                self._warn(f"DLCTL_METRICS of {self._spec['task']}: {text}")

    def _send_progress_and_metrics(
        self, read_metrics: Callable[[int | None], list[MetricsEvent]]
    ) -> None:
        first_step, steps = self._spec["first_step"], self._activity.steps
        if self._spec["reports_progress"] and (event := self._activity.new_progress(first_step)):
            self._context.emit(event)
        for metrics in read_metrics(first_step + steps if steps else None):
            self._context.emit(metrics)

    def _probe_peer(self) -> None:
        peer, key = self._spec["neighbour"], self._beacon_key
        while True:
            problem = network.why_unreachable(peer, key, _PROBE_SECONDS) if peer else None
            # A refusal shows that the host is reachable: its task has ended, or has yet to start.
            if problem in (None, *network.REFUSALS):
                self._peer_last_seen = time.monotonic()
            time.sleep(_PROBE_SECONDS / 2)

    def _warn(self, text: str) -> None:
        self._context.emit({"type": "warning", "text": text})


def _start(loop: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread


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
