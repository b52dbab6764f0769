"""A new supervisor for a run that is under way. It learns all that it needs from the run folder."""

from __future__ import annotations

import contextlib
import json
import os
from concurrent.futures import wait
from pathlib import Path

from dlctl.errors import DlctlError, HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.host import Host
from dlctl.hosts.tree import files_in
from dlctl.launch.driver import Driver
from dlctl.launch.ending import failure_recorded, record_success, views_of
from dlctl.launch.fleet import Fleet
from dlctl.launch.interrupts import Interrupts
from dlctl.launch.outfitting import outfit_for
from dlctl.launch.run import export_for, fleet_for
from dlctl.launch.site import Site
from dlctl.launch.supplies import Supplies
from dlctl.records.folder import RunFolder
from dlctl.records.recorder import Recorder, SupervisedError
from dlctl.spec.kinds import stored_config
from dlctl.spec.roles import AnyConfig, run_hosts
from dlctl.transport.background import in_background
from dlctl.transport.dialer import Dialer

_CONNECT_SECONDS = 3


def main(path: str, answers: str) -> None:
    folder = RunFolder(Path(path))
    config = stored_config(folder.read_run_file())
    try:
        recorder = Recorder(folder, *views_of(config, folder))
    except SupervisedError:
        return
    # Whoever watches reads the outcome from the events.
    with contextlib.closing(recorder), contextlib.suppress(DlctlError), Interrupts() as interrupts:
        if not recorder.state.has_ended:
            recorder.has_begun = True
            with failure_recorded(recorder):
                _take_over(config, Dialer(**json.loads(answers)), recorder, interrupts)
                record_success(recorder)


def _take_over(
    config: AnyConfig, dialer: Dialer, recorder: Recorder, interrupts: Interrupts
) -> None:
    state, folder, environment = recorder.state, recorder.folder, config.environment
    if not (state.launches and recorder.generation_so_far and state.tasks) or (
        run_hosts(config).keys() - state.hosts.keys()
    ):
        raise DlctlError(f"{folder.events} is damaged, so the run cannot be taken over")
    for name in (name for name in environment.forward if name not in os.environ):
        text = f"{name} is not set here, so a host that has to be set up again will lack it"
        recorder.record("warning", text=text)
    variables, offsets = environment.values_here(), recorder.offsets()
    if not state.detached:
        recorder.record("detached")
    with contextlib.ExitStack() as cleanup:
        outfit = outfit_for(config, variables, folder.code, files_in(folder.code))
        fleet = fleet_for(config, outfit, dialer, recorder, interrupts)
        cleanup.callback(fleet.close)
        export = export_for(config, Path(state.project), outfit, cleanup)
        supplies = Supplies(folder.code, folder.outputs, export, state.exported)
        driver = Driver(Site.recorded(config, state), supplies, fleet, recorder, interrupts)
        hosts = fleet.hosts.values()
        finding = [in_background(_find, host, fleet, offsets.get(host.name, {})) for host in hosts]
        wait(finding, _CONNECT_SECONDS)
        driver.take_over()
        try:
            driver.run()
        except Exception as error:
            if isinstance(error, DlctlError):
                raise
            fleet.let_go()
            raise RuntimeError("this supervisor gives up, and leaves the run to another") from error


def _find(host: Host, fleet: Fleet, offsets: dict[str, int]) -> None:
    while not fleet.closed.is_set():
        try:
            return fleet.connect(host, create=False, offsets=offsets)
        except AgentGoneError as error:
            return fleet.inbox.put(error)
        except HostError:
            fleet.closed.wait(1)
    return None
