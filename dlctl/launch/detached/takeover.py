"""The background supervisor, which adopts a running run using only what its folder holds."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from pathlib import Path

import dlctl
from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.run_requirements import requirements_for
from dlctl.hosts.sync.manifest import files_in
from dlctl.launch.data_export import open_data_export
from dlctl.launch.outcome import file_writers_for, record_success, record_unsent, recording_failure
from dlctl.launch.prepared_cluster import PreparedCluster
from dlctl.launch.run_inputs import RunInputs
from dlctl.launch.supervision import Supervision
from dlctl.records.debug_log import log_to_file
from dlctl.records.event_writer import AlreadySupervisedError, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.signals import Interrupts
from dlctl.spec.load.stored import parse_stored_config
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.script import AnyConfig

logger = logging.getLogger(__name__)


def main(path: str, login_options: str) -> None:
    """Supervise the run in the folder `path` to its end. spawn.py starts this process."""
    folder = RunFolder(Path(path))
    config = parse_stored_config(folder.read_run_file())
    try:
        writer = EventWriter(folder, *file_writers_for(config, folder))
    except AlreadySupervisedError:
        return
    with (
        contextlib.closing(writer),
        log_to_file(folder.debug_log),
        contextlib.suppress(DlctlError),  # `dlctl attach` reads the error from the events
        Interrupts() as interrupts,
    ):
        if not writer.state.has_ended:
            writer.has_started_generation = True
            try:
                with recording_failure(writer):
                    _take_over(config, Connector(**json.loads(login_options)), writer, interrupts)
                    record_success(writer)
            finally:
                record_unsent(config, writer)


def _take_over(
    config: AnyConfig, connector: Connector, writer: EventWriter, interrupts: Interrupts
) -> None:
    state, folder, environment = writer.state, writer.folder, config.environment
    if not (state.launches and state.tasks) or (run_hosts(config).keys() - state.hosts.keys()):
        raise DlctlError(f"{folder.events} is damaged, so the run cannot be taken over")
    logger.info("dlctl %s is taking over generation %d", dlctl.__version__, state.generation)
    for name in (name for name in environment.forward if name not in os.environ):
        text = f"{name} is not set here, so a host that has to be set up again will lack it"
        writer.write({"type": "warning", "text": text})
    variables = environment.resolve_variables()
    if not state.detached:
        writer.write({"type": "detached"})
    with contextlib.ExitStack() as cleanup:
        requirements = requirements_for(config, variables, folder.code, files_in(folder.code))
        supervision = Supervision(config, requirements, connector, writer, interrupts)
        cleanup.callback(supervision.close)
        export = open_data_export(config, Path(state.project), requirements, cleanup)
        inputs = RunInputs(folder.code, folder.outputs, export, state.exported_digest, config)
        try:
            supervision.take_over(PreparedCluster.from_state(config, state), inputs)
        except DlctlError:
            raise
        except Exception as error:
            # The run itself may be fine. A RuntimeError is not recorded as its end.
            supervision.leave_agents_running()
            raise RuntimeError("this supervisor gives up, and leaves the run to another") from error
