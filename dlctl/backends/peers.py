"""The backend of a supervisor that runs on one of the run's own hosts."""

from __future__ import annotations

from collections.abc import Mapping

from dlctl.backends.base import Backend, LoginOptions
from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.keyed_stream import KeyedStream
from dlctl.transport.stream import Stream


class PeerBackend(Backend):
    """Reaches running agents at their own ports. It has no SSH keys, so it cannot start one."""

    def __init__(self, login: LoginOptions, peers: Mapping[str, tuple[str, int]], key: str) -> None:
        super().__init__(login)
        self._peers, self._key = peers, key

    def handles(self, host: str, settings: HostSettings) -> bool:
        return True

    def open(self, host: str, settings: HostSettings, command: str) -> Stream:
        raise HostError(f"only the launcher can log in to {host}", host=host)

    def open_agent(self, host: str) -> Stream:
        if host not in self._peers:
            raise ConnectionRefusedError
        return KeyedStream(self._peers[host], self._key)
