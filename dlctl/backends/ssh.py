"""The backend for hosts that are reached over SSH."""

from __future__ import annotations

import dataclasses
import logging
import threading
from typing import TYPE_CHECKING

from dlctl.backends.base import Backend, LoginOptions
from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.ssh.config import has_openssh
from dlctl.transport.ssh.fallback import NeedsOpenSshError
from dlctl.transport.ssh.openssh import open_with_openssh
from dlctl.transport.stream import Stream

if TYPE_CHECKING:
    from dlctl.transport.ssh.paramiko_client import ParamikoClient

logger = logging.getLogger(__name__)


class SshBackend(Backend):
    """Logs in with paramiko, or with the system's ssh where a host's settings or login need it."""

    def __init__(self, login: LoginOptions) -> None:
        super().__init__(login)
        self._paramiko_client: ParamikoClient | None = None
        self._paramiko_lock = threading.Lock()
        self._fallback_hosts: set[str] = set()
        """The hosts that the system's ssh was used for, because paramiko could not log in."""

    def handles(self, host: str, settings: HostSettings) -> bool:
        return True

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        if settings.transport == "openssh":
            return self._open_with_openssh(host, settings, command)
        try:
            return self._paramiko().open(host, settings, command)
        except NeedsOpenSshError as error:
            if not has_openssh():
                raise
            reason = error.reason
        logger.debug("%s: using the system's ssh, as %s needs it", host, reason)
        self._fallback_hosts.add(host)
        try:
            return self._open_with_openssh(host, settings, command)
        except HostError as error:
            error.hints.append(f"the system's ssh was used, as {reason} needs it")
            raise

    def check_unattended(self, host: str, settings: HostSettings) -> None:
        # The user may have typed a password into the system's ssh, which no other process has.
        uses_openssh = settings.transport == "openssh" or host in self._fallback_hosts
        if not (uses_openssh and self.login.prompter):
            return
        unattended = SshBackend(dataclasses.replace(self.login, prompter=None))
        try:
            unattended.open(host, settings, "exit").close()
        except HostError as error:
            error.hints = [
                "a detached run must be able to log in with no questions",
                "put the key into ssh-agent, or keep a connection open with ControlPersist",
            ]
            raise

    def _open_with_openssh(self, host: str, settings: HostSettings, command: str) -> Stream:
        login = self.login
        return open_with_openssh(host, settings, command, login.prompter, login.accept_new_keys)

    def _paramiko(self) -> ParamikoClient:
        with self._paramiko_lock:
            if self._paramiko_client is None:
                # paramiko is slow to import.
                from dlctl.transport.ssh.paramiko_client import ParamikoClient

                self._paramiko_client = ParamikoClient(
                    self.login.prompter, self.login.accept_new_keys, self.login.passphrases
                )
            return self._paramiko_client
