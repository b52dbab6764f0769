"""Provisions a host of a training run again, after a fault has cost the host its agent."""

from __future__ import annotations

import logging
from collections.abc import Callable

from dlctl.errors import DlctlError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.provision import Reprovisioner
from dlctl.launch.run_inputs import RunInputs
from dlctl.protocol.events import Event
from dlctl.spec.placement.tasks import Placement

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2


def reprovision_until_ready(
    host: Host,
    inputs: RunInputs,
    placement: Placement,
    torch_version: str | None,
    fleet: Fleet,
    send: Callable[[Event], None],
    set_up_standby: Callable[[Host], None] | None,
) -> None:
    """Retry until the host is ready or the fleet closes. `send` gets the events that result."""
    while not fleet.closed.is_set():
        logger.info("%s: provisioning the host again", host.name)
        try:
            _TrainingReprovisioner(fleet, host, inputs, placement, torch_version).provision()
            if set_up_standby:
                set_up_standby(host)
            send({"type": "clock", "host": host.name, "offset": host.clock_offset()})
            send({"type": "equipped", "host": host.name})
            return
        except DlctlError as error:
            if fleet.closed.is_set():
                return
            text = f"{host.name} cannot rejoin yet: {error.message}"
            logger.info("%s", text)
            send({"type": "warning", "text": text})
            fleet.closed.wait(_RETRY_SECONDS)


class _TrainingReprovisioner(Reprovisioner):
    """Gives a host the same GPUs and the same data as before."""

    def __init__(
        self,
        fleet: Fleet,
        host: Host,
        inputs: RunInputs,
        placement: Placement,
        torch_version: str | None,
    ) -> None:
        gpus = placement.gpus_of(host.name)
        super().__init__(
            fleet, host, inputs.code_manifest, inputs.model, torch_version=torch_version, gpus=gpus
        )
        self._inputs, self._placement = inputs, placement

    def ship_data(self) -> None:
        self._inputs.ship_data(self.host, self._placement)
