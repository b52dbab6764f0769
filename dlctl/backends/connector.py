"""Opens a stream to any host, by the transport that its settings choose."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from dlctl.errors import HostError
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.config import has_openssh
from dlctl.transport.ssh.fallback import NeedsOpenSshError
from dlctl.transport.ssh.openssh import open_with_openssh
from dlctl.transport.stream import Stream

if TYPE_CHECKING:
    from dlctl.transport.ssh.paramiko_client import ParamikoClient


def is_this_machine(host: str, settings: HostSettings) -> bool:
    return host == LOCALHOST and not (settings.ssh_port or settings.user)


class Connector:
    """One for each command, so that a question is asked once and a jump host is shared."""

    def __init__(
        self,
        terminal: Prompter | None = None,
        *,
        accept_new_keys: bool = False,
        passphrases: dict[str, str] | None = None,
    ) -> None:
        self._passphrases = passphrases or {}
        """Of the key files that have been unlocked."""
        self.prompter, self._accept_new_keys = terminal, accept_new_keys
        self._client: ParamikoClient | None = None
        self._handed_over: set[str] = set()
        """Hosts that the system's ssh has logged in to, because paramiko could not."""
        self._making = threading.Lock()

    def login_options(self) -> dict[str, Any]:
        """The keywords for a Dialer that is to do as much with no terminal."""
        return {"accept_new_keys": self._accept_new_keys, "passphrases": self._passphrases}

    def check_unattended(self, host: str, settings: HostSettings) -> None:
        """The system's ssh may have been given a password, which no other process has."""
        if self.prompter and (settings.transport == "openssh" or host in self._handed_over):
            try:
                Connector(**self.login_options()).open(host, settings, "exit").close()
            except HostError as error:
                error.hints = [
                    "a detached run must be able to log in with no questions",
                    "put the key into ssh-agent, or keep a connection open with ControlPersist",
                ]
                raise

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        if is_this_machine(host, settings):
            return ProcessStream(["/bin/sh", "-c", command])
        if settings.transport == "openssh":
            return open_with_openssh(host, settings, command, self.prompter, self._accept_new_keys)
        try:
            return self._paramiko().open(host, settings, command)
        except NeedsOpenSshError as error:
            if not has_openssh():
                raise
            reason = error.reason
        self._handed_over.add(host)
        try:
            return open_with_openssh(host, settings, command, self.prompter, self._accept_new_keys)
        except HostError as error:
            error.hints.append(f"the system's ssh was used, as {reason} needs it")
            raise

    def _paramiko(self) -> ParamikoClient:
        with self._making:
            if self._client is None:
                from dlctl.transport.ssh.paramiko_client import (
                    ParamikoClient,  # paramiko is slow to import
                )

                self._client = ParamikoClient(
                    self.prompter, self._accept_new_keys, self._passphrases
                )
            return self._client
