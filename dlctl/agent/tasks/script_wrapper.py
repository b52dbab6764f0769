"""The task that stands beside a user's script, which knows nothing of dlctl, and speaks for it."""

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

from ...protocol.events import PEER_LOSS_PATTERN
from ...protocol.frames import JsonObject
from ...protocol.paths import CODE
from ...protocol.task_context import TaskContext
from .. import network
from ..probe.nvidia_smi import narrow_visible
from ..socket_interface import interface_defaults

GRACE_SECONDS = 30
"""Between SIGTERM and SIGKILL, as under torchrun."""
_PULSE_SECONDS, _KNOCK_SECONDS = 0.25, 1.0
_TAIL_BYTES, _LONGEST_MESSAGE_LINES = 1 << 16, 20
_RANK_PREFIX = re.compile(r"(?m)^\[rank\d+\]: ?")
_TRACEBACK = re.compile(
    r'(?m)^(?:Traceback \(most recent call last\):\n)?(?:  File ".*\n(?: .*\n)*)+(\S.*)'
)
_DISTRIBUTED = re.compile(r"torch\.distributed\.Dist\w*Error|dlctl\.errors\.LostPeerError")


def run_script(link: TaskContext) -> None:
    ScriptWrapper(link).run()


class ScriptWrapper:
    def __init__(self, link: TaskContext) -> None:
        self._link, self._order = link, link.spec
        self._project = (link.folder / CODE).resolve()
        self._script = subprocess.Popen(
            [sys.executable, *self._order["command"]],
            cwd=self._project,
            env=_variables(link) | {"PWD": str(self._project)},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self._tail = b""
        self._is_halted = False
        self._stopped_since: float | None = None
        self._reached = time.monotonic()

    def run(self) -> None:
        link = self._link
        link.emit("started", pid=self._script.pid)
        link.emit("script", activity="running")
        if link.listener:
            network.Beacon(link.listener, self._order["token"])
        relay = threading.Thread(target=self._relay_errors, daemon=True)
        relay.start()
        for work in (self._obey, self._beat, self._knock):
            threading.Thread(target=work, daemon=True).start()
        code = self._wait()
        link.emit("script_ended")  # the agent then takes its last output, however busy it is
        relay.join(0.5)  # a child of the script may hold the pipe open
        if code == 0 and not self._is_halted:
            link.emit("script", activity="finished")
        elif failure := not self._is_halted and self._failure(code):
            link.emit("failure", **failure)
        link.emit("outcome", code=code or (-signal.SIGTERM if self._is_halted else 0))
        os._exit(0)

    def _wait(self) -> int:
        while True:
            _, status = os.waitpid(self._script.pid, os.WUNTRACED | os.WCONTINUED)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                return os.waitstatus_to_exitcode(status)
            self._stopped_since = time.monotonic() if os.WIFSTOPPED(status) else None

    def _relay_errors(self) -> None:
        assert self._script.stderr
        while data := os.read(self._script.stderr.fileno(), _TAIL_BYTES):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            while data:
                data = data[os.write(2, data) :]

    def _obey(self) -> None:
        with contextlib.suppress(OSError):
            if "halt" in self._link.commands():
                self._is_halted = True
                self._link.emit("saving")
                os.kill(self._script.pid, signal.SIGTERM)
                time.sleep(GRACE_SECONDS)
                os.kill(self._script.pid, signal.SIGKILL)

    def _beat(self) -> None:
        """Whether a script waits for a peer cannot be seen, but that it would have to can."""
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                waited = max(0, now - self._reached - _KNOCK_SECONDS)
                frozen = now - (self._stopped_since or now)
                self._link.emit("pulse", role=self._order["role"], waited=waited, frozen=frozen)
                time.sleep(_PULSE_SECONDS)

    def _knock(self) -> None:
        neighbour = self._order["neighbour"]
        while True:
            beacon = neighbour and (*neighbour, self._order["token"])
            # A refusal is an answer too: that task has ended, or has yet to start.
            if not beacon or network.reach(beacon, _KNOCK_SECONDS) in (None, *network.REFUSALS):
                self._reached = time.monotonic()
            time.sleep(_KNOCK_SECONDS / 2)

    def _failure(self, code: int) -> JsonObject | None:
        """None where the signal that killed it says all there is to say."""
        said = _RANK_PREFIX.sub("", self._tail.decode(errors="replace"))
        said = said.replace(f"{self._project}/", "")
        found = _last_traceback(said) if code > 0 else None
        message = found[1] if found else f"exit code {code}"
        ending = "\n".join(said.strip().splitlines()[-5:])
        echo = bool(
            PEER_LOSS_PATTERN.search(message if found else ending) or _DISTRIBUTED.match(message)
        )
        if code < 0 and not (echo and code == -signal.SIGABRT):
            return None
        last = "".join(_words_in(said[found.end() if found else 0 :])[-1:])[:500]
        error = {
            "kind": "TrainingError",
            "exit_code": 1,
            "message": message[:500],
            "hints": [f"its last words: {last}"] if last else [],
            "task": None,
            "host": None,
            "traceback": f"{found[0]}\n" if found else None,
            "others": [],
        }
        facts = {"echo": echo, "certain": False, "lacks_file": True, "committed": None}
        return {"error": error, "place": f"in {self._order['name']}", "is_script": True, **facts}


def _last_traceback(said: str) -> re.Match[str] | None:
    """Not one that Python ignored while it was exiting, or that the script went on after."""
    found = [
        each
        for each in _TRACEBACK.finditer(said)
        if not said[: each.start()].rstrip().rpartition("\n")[2].startswith("Exception ignored")
    ]
    is_fatal = found and len(_words_in(said[found[-1].end() :])) <= _LONGEST_MESSAGE_LINES
    return found[-1] if is_fatal else None


def _words_in(said: str) -> list[str]:
    """Its lines, but for rules, and the warnings that torch prints as it exits."""
    lines = (line.strip(" |+") for line in said.splitlines())
    return [line for line in lines if re.search(r"\w", line) and not line.startswith("[W")]


def _variables(link: TaskContext) -> dict[str, str]:
    order, variables = link.spec, dict(os.environ)
    defaults = {"TORCHELASTIC_ERROR_FILE": str(link.folder / f"error-{os.getpid()}.json")}
    defaults |= interface_defaults(order["address"])
    if (gpus := order["gpus"]) is not None:
        variables["CUDA_VISIBLE_DEVICES"] = narrow_visible(variables, gpus)
    paths = [variables.get("PYTHONPATH"), str(Path(__file__).parents[3])]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return defaults | order["defaults"] | variables
