"""The interface that every backend implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.prompter import Prompter
from dlctl.transport.stream import Stream


@dataclass(frozen=True)
class LoginOptions:
    """How a backend gets the answers that a login needs."""

    prompter: Prompter | None = None
    """Asks the user. It is None where there is no terminal."""
    accept_new_keys: bool = False
    passphrases: dict[str, str] = field(default_factory=dict, repr=False)
    """The passphrase of each key file that has been unlocked. Backends add to it."""


class Backend(ABC):
    """A source of hosts. It allocates them, opens byte streams to them, and releases them.

    One instance serves all of a command's hosts that it handles, and any thread may call it.
    """

    is_local = False
    """Whether its hosts share the launcher's Python, files and environment variables."""

    def __init__(self, login: LoginOptions) -> None:
        self.login = login

    @abstractmethod
    def handles(self, host: str, settings: HostSettings) -> bool:
        """Return whether this host of the cluster spec belongs to this backend."""

    def allocate(self, launch_id: str, hosts: Mapping[str, HostSettings]) -> None:
        """Wait until all of these hosts are available to the launch, or raise HostError.

        The default suits hosts that are always there.
        """
        return

    @abstractmethod
    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        """Run a shell command on the host, and return a stream to its stdin and stdout."""

    def open_agent(self, host: str) -> Stream | None:
        """Return a stream straight to the host's agent, or None if `open` must run a relay."""
        return None

    def release(self, launch_id: str) -> None:
        """Give back the launch's hosts, and cancel an `allocate` that is still waiting.

        For a detached run, the caller is not the process that called `allocate`.
        """
        return

    def check_unattended(self, host: str, settings: HostSettings) -> None:
        """Raise HostError unless a process with no terminal could `open` this host too."""
        return
