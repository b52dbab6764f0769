"""The former interface of `RunInputs` and `reprovision_until_ready`."""

from __future__ import annotations

from typing import Any

from dlctl.hosts.host import Host
from dlctl.launch.rejoin import reprovision_until_ready
from dlctl.launch.run_inputs import RunInputs


class RunProvisioner(RunInputs):
    def ship_code(self, host: Host) -> int:
        return self.code_manifest.get().ship(host.client, "code")

    def reprovision_until_ready(self, host: Host, *arguments: Any) -> None:
        reprovision_until_ready(host, self, *arguments)
