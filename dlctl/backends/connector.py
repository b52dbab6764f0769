"""Chooses the backend for each host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypedDict

from dlctl.backends.base import Backend, LoginOptions
from dlctl.backends.local import LocalBackend
from dlctl.backends.peers import PeerBackend
from dlctl.backends.slurm import SlurmBackend
from dlctl.backends.ssh import SshBackend
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.prompter import Prompter
from dlctl.transport.stream import Stream

BACKENDS: tuple[type[Backend], ...] = (LocalBackend, SshBackend)
"""A host gets the first backend that handles it. SSH handles every host, so it comes last."""


class UnattendedLogin(TypedDict):
    """The keywords with which a detached supervisor makes its `Connector`."""

    accept_new_keys: bool
    passphrases: dict[str, str]


class Connector:
    """The backends of one command.

    A command makes only one connector, so that the user is asked each question once and hosts
    share the connection to a jump host.
    """

    def __init__(
        self,
        prompter: Prompter | None = None,
        *,
        accept_new_keys: bool = False,
        passphrases: dict[str, str] | None = None,
    ) -> None:
        self.prompter = prompter
        self._login = LoginOptions(prompter, accept_new_keys, passphrases or {})
        self._backends = [backend(self._login) for backend in BACKENDS]

    def use_allocation(self, job: str, nodes: Mapping[str, str]) -> None:
        """Reach these hosts as steps of a Slurm job. `nodes` has the node of each host."""
        self._backends.insert(0, SlurmBackend(self._login, job, nodes))

    def use_peers(self, peers: Mapping[str, tuple[str, int]], key: str) -> None:
        """Reach all hosts at their agents' own addresses, as a supervisor on a host must."""
        self._backends = [PeerBackend(self._login, peers, key)]

    def backend_for(self, host: str, settings: HostSettings) -> Backend:
        return next(backend for backend in self._backends if backend.handles(host, settings))

    def allocate(self, launch_id: str, hosts: Mapping[str, HostSettings]) -> None:
        """Have each backend allocate its share of these hosts."""
        for backend, its_hosts in self._by_backend(hosts).items():
            backend.allocate(launch_id, its_hosts)

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        """Run a shell command on the host, and return a stream to its stdin and stdout."""
        return self.backend_for(host, settings).open(host, settings, command)

    def release(self, launch_id: str, hosts: Mapping[str, HostSettings]) -> None:
        """Give these hosts back to their backends."""
        for backend in self._by_backend(hosts):
            backend.release(launch_id)

    def check_unattended(self, host: str, settings: HostSettings) -> None:
        """Raise HostError unless a process with no terminal could reach this host too."""
        self.backend_for(host, settings).check_unattended(host, settings)

    def login_options(self) -> UnattendedLogin:
        """Return the user's answers so far, for a process that has no terminal."""
        login = self._login
        return {"accept_new_keys": login.accept_new_keys, "passphrases": login.passphrases}

    def _by_backend(
        self, hosts: Mapping[str, HostSettings]
    ) -> dict[Backend, dict[str, HostSettings]]:
        groups: dict[Backend, dict[str, HostSettings]] = defaultdict(dict)
        for host, settings in hosts.items():
            groups[self.backend_for(host, settings)][host] = settings
        return groups
