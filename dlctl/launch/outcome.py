"""Records how a run ended. The first launcher and any later supervisor both use this."""

from __future__ import annotations

import contextlib
import logging
import shlex
from collections.abc import Iterator

from dlctl.errors import DlctlError, SpecError, StoppedError
from dlctl.hosts.agent_client import ReplacedError
from dlctl.protocol.checkpoint_layout import TRAIN_STATE
from dlctl.protocol.events import EndEvent, EndStatus
from dlctl.records.event_writer import EventListener, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.metric_gates import check_metric_gates
from dlctl.spec.run.script import AnyConfig
from dlctl.views.tensorboard import TensorBoardWriter
from dlctl.views.trackers.listener import TrackerStarter, wait_for_trackers

logger = logging.getLogger(__name__)


def file_writers_for(config: AnyConfig, folder: RunFolder) -> list[EventListener]:
    """Return the listeners that write the run's events to TensorBoard's files and to trackers."""
    listeners: list[EventListener] = [TrackerStarter(config.track, folder)]
    if isinstance(config, RunConfig) and config.tensorboard:
        listeners.append(TensorBoardWriter(folder.tensorboard))
    return listeners


def record_unsent(config: AnyConfig, writer: EventWriter) -> None:
    """Once a run has ended, wait briefly for its trackers, and warn of any that lacks a part."""
    if writer.state.has_ended and writer.state.tasks:
        with contextlib.suppress(OSError):
            for text in list(wait_for_trackers(config.track, writer.folder)):
                writer.write({"type": "warning", "text": text})


def record_success(writer: EventWriter) -> None:
    """Record that training finished, and any `--require` that it missed."""
    state = writer.state
    _record_end(writer, "succeeded", check_metric_gates(state.require, state.requirable_metrics))


@contextlib.contextmanager
def recording_failure(writer: EventWriter) -> Iterator[None]:
    """Record an error from the block as the end of the run, set its `result`, and re-raise it."""
    previous_end = writer.state.last_end
    try:
        try:
            yield
        except OSError as error:
            where = error.filename or "the run folder"
            hint = "check the space and permissions there, or choose another --run-dir"
            raise DlctlError(f"cannot use {where}: {error.strerror or error}", hint) from error
    except DlctlError as error:
        logger.info("%s: %s", type(error).__name__, error)
        if writer.has_started_generation and not isinstance(error, ReplacedError):
            _add_resume_hints(error, writer.folder)
            status: EndStatus = "stopped" if isinstance(error, StoppedError) else "failed"
            with contextlib.suppress(OSError):
                _record_end(writer, status, error)
                error.result = writer.state.result()
                if previous_end and isinstance(error, SpecError) and not writer.state.has_trained:
                    # The tasks refused to resume, so the run keeps the outcome that it had.
                    status, record = previous_end["status"], previous_end["error"]
                    writer.write({"type": "end", "status": status, "error": record})
            error.result = error.result or writer.state.result()
        raise


def record_failure_to_start(folder: RunFolder, error: DlctlError, last: EndEvent | None) -> None:
    """Record the end of a staged run whose launch recorded nothing. A success stays one."""
    status: EndStatus = "stopped" if isinstance(error, StoppedError) else "failed"
    with contextlib.closing(EventWriter(folder)) as writer:
        writer.write({"type": "end", "status": status, "error": error.to_record()})
        if last and last["status"] == "succeeded":
            writer.write(
                {"type": "warning", "text": f"the last --resume did not start: {error.message}"}
            )
            writer.write({"type": "end", "status": "succeeded", "error": last["error"]})


def _add_resume_hints(error: DlctlError, folder: RunFolder) -> None:
    """Say how to resume, unless there is no checkpoint or the error has its own remedy."""
    has_remedy = error.exit_code == 2 or any("--resume" in hint for hint in error.hints)
    if has_remedy or not any(folder.checkpoints.glob(f"*/{TRAIN_STATE}.json")):
        return
    run = shlex.quote(display_path(folder.path))
    error.hints.append(f"go on from its last checkpoint with: dlctl train --resume {run}")
    if error.traceback:
        error.hints.append("if you change your code first, add --update-code")


def _record_end(writer: EventWriter, status: EndStatus, error: DlctlError | None) -> None:
    from dlctl.views.run_report import write_report  # importing jinja2 would slow the start

    logger.info("the run has %s", status)
    end: EndEvent = {"type": "end", "status": status, "error": error.to_record() if error else None}
    writer.write({**end, "result": writer.state.result_after(end).to_json() | {"run_dir": None}})
    with contextlib.suppress(OSError):  # `dlctl report` can write it later
        write_report(writer.folder)
