"""Calls one of dlctl's functions on this machine, in a process that may import torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.provision import Provisioner
from dlctl.hosts.remote_call import call_on_host
from dlctl.signals import Interrupts
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import HostSettings


class LocalAgent:
    """An agent on this machine. It uses this Python as it is, and installs nothing.

    Its processes and its folder are removed when it is closed, and also if the launcher is killed.
    """

    def __init__(self, requirements: HostRequirements) -> None:
        as_it_is = dataclasses.replace(requirements, libraries={}, lines=(), preload_modules=())
        self._fleet = Fleet({LOCALHOST: HostSettings()}, as_it_is, Connector(), Interrupts())
        self._fleet.safe_to_delete = {LOCALHOST}
        self._host, self._is_started = self._fleet.hosts[LOCALHOST], False

    def start(self) -> Path:
        """Start the agent unless it has started, and return its folder."""
        if not self._is_started:
            Provisioner(self._fleet).provision()
            self._is_started = True
        return Path(self._host.facts["folder"])

    def call(
        self,
        entry: str,
        request: Mapping[str, object],
        project: Path,
        on_output: Callable[[str], None] = lambda line: None,
    ) -> Any:
        """Call `entry` (`module:function`) inside `project`, as `call_on_host` does."""
        self.start()
        return call_on_host(self._host, entry, request, project, on_output)

    def close(self) -> None:
        self._fleet.close()
