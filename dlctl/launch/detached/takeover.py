"""A new supervisor for a run that is under way. It learns all that it needs from the run folder."""

from __future__ import annotations

import contextlib
import json
import os
from concurrent.futures import wait
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.run_requirements import requirements_for
from dlctl.hosts.sync.manifest import files_in
from dlctl.launch.launcher import export_for, fleet_for
from dlctl.launch.outcome import file_writers_for, record_success, recording_failure
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_provisioner import RunProvisioner
from dlctl.launch.supervisor.driver import Driver
from dlctl.records.event_writer import AlreadySupervisedError, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.signals import Interrupts
from dlctl.spec.placement.api import parse_stored_config
from dlctl.spec.placement.roles import AnyConfig, run_hosts

_CONNECT_SECONDS = 3


def main(path: str, answers: str) -> None:
    folder = RunFolder(Path(path))
    config = parse_stored_config(folder.read_run_file())
    try:
        recorder = EventWriter(folder, *file_writers_for(config, folder))
    except AlreadySupervisedError:
        return
    # Whoever watches reads the outcome from the events.
    with contextlib.closing(recorder), contextlib.suppress(DlctlError), Interrupts() as interrupts:
        if not recorder.state.has_ended:
            recorder.has_started_generation = True
            with recording_failure(recorder):
                _take_over(config, Connector(**json.loads(answers)), recorder, interrupts)
                record_success(recorder)


def _take_over(
    config: AnyConfig, dialer: Connector, recorder: EventWriter, interrupts: Interrupts
) -> None:
    state, folder, environment = recorder.state, recorder.folder, config.environment
    if not (state.launches and recorder.last_generation_events and state.tasks) or (
        run_hosts(config).keys() - state.hosts.keys()
    ):
        raise DlctlError(f"{folder.events} is damaged, so the run cannot be taken over")
    for name in (name for name in environment.forward if name not in os.environ):
        text = f"{name} is not set here, so a host that has to be set up again will lack it"
        recorder.record("warning", text=text)
    variables, offsets = environment.resolve_variables(), recorder.offsets()
    if not state.detached:
        recorder.record("detached")
    with contextlib.ExitStack() as cleanup:
        outfit = requirements_for(config, variables, folder.code, files_in(folder.code))
        fleet = fleet_for(config, outfit, dialer, recorder, interrupts)
        cleanup.callback(fleet.close)
        export = export_for(config, Path(state.project), outfit, cleanup)
        supplies = RunProvisioner(folder.code, folder.outputs, export, state.exported_digest)
        driver = Driver(
            PreparedCluster.from_state(config, state), supplies, fleet, recorder, interrupts
        )
        hosts = fleet.hosts.values()
        finding = [run_in_thread(_find, host, fleet, offsets.get(host.name, {})) for host in hosts]
        wait(finding, _CONNECT_SECONDS)
        driver.take_over()
        try:
            driver.run()
        except Exception as error:
            if isinstance(error, DlctlError):
                raise
            fleet.leave_agents_running()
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
