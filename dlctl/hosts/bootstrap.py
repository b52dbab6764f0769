"""Opens a channel to a host's agent: finds Python there, and sends it the agent's source.

agent/bootstrap.py is the other side of this exchange.
"""

from __future__ import annotations

import concurrent.futures
import json
import logging
import secrets
import shlex
import sys
import sysconfig
import zlib
from pathlib import Path

import dlctl
from dlctl.backends.connector import Connector
from dlctl.concurrency import computed_once, run_in_thread
from dlctl.errors import HostError
from dlctl.protocol.failover import Vote
from dlctl.protocol.frames import read_frame
from dlctl.protocol.session import RelayArguments, RelayStatus
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.stream import Stream

logger = logging.getLogger(__name__)

OLDEST_PYTHON = "3.10"
START_SECONDS = 30
PYTHON_HINT = "name another with `python: PATH` under the cluster spec's defaults or hosts"

# Any login shell can run this command. The rest goes to sh through stdin, where ps cannot see it.
_COMMAND = "exec /bin/sh"
_RUN_FIRST_STAGE = 'import os; exec(os.environ.pop("DLCTL_FIRST_STAGE"))'
_PACKAGE = Path(dlctl.__file__).parent


class AgentGoneError(HostError):
    """The host is reachable, but the agent is no longer running there."""

    def __init__(self, host: str, vote: Vote | None = None) -> None:
        hint = "it may have been restarted, or have been without the launcher for too long"
        super().__init__(f"{host} is up, but the run's processes there are gone", hint, host=host)
        self.vote = vote
        """The agent's last supervisor, if that is known."""


def open_channel(
    connector: Connector,
    host: str,
    settings: HostSettings,
    agent_name: str,
    *,
    create: bool,
    task_socket: str | None = None,
) -> Stream:
    """Return a stream to the named agent. With `create`, start the agent if it is not running.

    With `task_socket`, the stream leads to that Unix socket of one of the agent's tasks.
    """
    try:
        if direct := connector.backend_for(host, settings).open_agent(host):
            return direct
    except ConnectionRefusedError:
        raise AgentGoneError(host) from None
    except OSError as error:
        raise HostError(f"cannot reach {host}: {error.strerror or error}", host=host) from None
    stream = connector.open(host, settings, _COMMAND)
    is_local = connector.backend_for(host, settings).is_local
    python = settings.python or (sys.executable if is_local else "")
    arguments: RelayArguments = {"name": agent_name, "create": create, "task_socket": task_socket}
    try:
        run_in_thread(_start_relay, stream, host, python, arguments).result(START_SECONDS)
    except concurrent.futures.TimeoutError:
        stream.close()
        raise HostError(
            f"{host}: its shell did not start Python within {START_SECONDS} s",
            "check that its shell's start-up files do not wait for input",
            host=host,
        ) from None
    except BaseException:
        stream.close()
        raise
    logger.debug("%s: opened a channel to the agent %s", host, agent_name)
    return stream


def start_script(python: str, marker: str) -> str:
    """Return a POSIX shell script that finds Python, and runs agent/bootstrap.py in it.

    The script prints the marker and then `missing`, `old VERSION` or `ready`.
    """
    values = {
        "setting": python,
        "own": sys.executable,
        "own_libraries": sysconfig.get_path("purelib"),
        "DLCTL_FIRST_STAGE": (_PACKAGE / "agent/bootstrap.py").read_text(),
    }
    # The braces make sh read the whole script before Python takes over stdin.
    return "\n".join(
        [
            "{",
            *(f"{name}={shlex.quote(value)}" for name, value in values.items()),
            Path(__file__).with_name("find_python.sh").read_text(),
            f'[ -f "$python" ] && [ -x "$python" ] || {{ echo {marker} missing; exit 1; }}',
            "export DLCTL_FIRST_STAGE",
            f'exec "$python" -c {shlex.quote(_RUN_FIRST_STAGE)} {marker} {OLDEST_PYTHON}',
            "}\n",
        ]
    )


def _start_relay(stream: Stream, host: str, python: str, arguments: RelayArguments) -> None:
    marker = f"dlctl-agent-{secrets.token_hex(4)}"
    try:
        stream.send(start_script(python, marker).encode(errors="surrogateescape"))
        state, _, version = _after_marker(stream, marker).partition(" ")
        if state == "missing":
            problem = f"there is no Python at {python}" if python else "found no python3 there"
            raise HostError(f"{host}: {problem}", f"install it, or {PYTHON_HINT}", host=host)
        if state == "old":
            problem = f"its Python is {version}, and dlctl needs {OLDEST_PYTHON} or newer"
            raise HostError(f"{host}: {problem}", PYTHON_HINT, host=host)
        sources = _compressed_sources()
        stream.send(json.dumps([len(sources), arguments]).encode() + b"\n" + sources)
        status: RelayStatus = read_frame(stream.receive)[0]
    except (EOFError, OSError) as error:
        raise HostError(
            f"{host}: {python or 'Python'} did not start: {stream.last_error_line() or error}",
            f"check that the account may run commands and that this Python works, or {PYTHON_HINT}",
            host=host,
        ) from None
    if "gone" in status:
        raise AgentGoneError(host, status.get("vote"))
    if "refused" in status:
        raise HostError(
            f"{host}: the agent cannot use {status['refused']}",
            "it needs to write to ~/.cache, or to XDG_CACHE_HOME if that is set there",
            host=host,
        )


def _after_marker(stream: Stream, marker: str) -> str:
    """Return the rest of the marker's line, skipping whatever the shell's start-up files print."""
    seen = b""
    while data := stream.receive(1 << 16):
        seen = seen[-256:] + data
        rest, newline, _ = seen.partition(f"{marker} ".encode())[2].partition(b"\n")
        if newline:
            return rest.decode(errors="replace")
    last_line = seen.decode(errors="replace").strip().rpartition("\n")[2]
    raise EOFError(last_line or "it exited without any output")


@computed_once
def _compressed_sources() -> bytes:
    """Return the source of the `agent` and `protocol` packages, for agent/bootstrap.py."""
    sources = {"dlctl.__init__": ""}  # the real one imports the rest of dlctl
    for package in ("agent", "protocol"):
        for path in (_PACKAGE / package).rglob("*.py"):
            module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
            sources[module] = path.read_text(encoding="utf-8")
    return zlib.compress(json.dumps(sources).encode(), 1)
