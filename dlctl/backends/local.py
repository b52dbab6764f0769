"""The backend for the machine that the launcher runs on."""

from __future__ import annotations

from dlctl.backends.base import Backend
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.stream import Stream


class LocalBackend(Backend):
    """Runs the commands for `localhost` as child processes, with no SSH."""

    is_local = True

    def handles(self, host: str, settings: HostSettings) -> bool:
        # With a port or a user, `localhost` is an SSH server, such as the end of a tunnel.
        return host == LOCALHOST and not (settings.ssh_port or settings.user)

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        return ProcessStream(["/bin/sh", "-c", command])
