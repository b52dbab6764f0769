"""Records how a run ended, whichever supervisor saw it through."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator

from dlctl.errors import DlctlError, SpecError, StoppedError
from dlctl.hosts.agent_client import ReplacedError
from dlctl.records.event_writer import EventListener, EventWriter
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.spec.placement.roles import AnyConfig
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.metric_gates import check_metric_gates
from dlctl.views.tensorboard import TensorBoardWriter


def file_writers_for(config: AnyConfig, folder: RunFolder) -> list[EventListener]:
    is_wanted = isinstance(config, RunConfig) and config.tensorboard
    return [TensorBoardWriter(folder.tensorboard)] if is_wanted else []


def record_success(recorder: EventWriter) -> None:
    state = recorder.state
    _record_end(recorder, "succeeded", check_metric_gates(state.require, state.requirable_metrics))


@contextlib.contextmanager
def recording_failure(recorder: EventWriter) -> Iterator[None]:
    """The error's `result` says how far the run came."""
    earlier = recorder.state.last_end
    try:
        try:
            yield
        except OSError as error:
            where = error.filename or "the run folder"
            hint = "check the space and permissions there, or choose another --run-dir"
            raise DlctlError(f"cannot use {where}: {error.strerror or error}", hint) from error
    except DlctlError as error:
        if recorder.has_started_generation and not isinstance(error, ReplacedError):
            says_how = error.exit_code == 2 or any("--resume" in hint for hint in error.hints)
            if any(recorder.folder.checkpoints.glob("*/course.json")) and not says_how:
                run = shlex.quote(display_path(recorder.folder.path))
                error.hints.append(
                    f"go on from its last checkpoint with: dlctl train --resume {run}"
                )
                if error.traceback:
                    error.hints.append("if you change your code first, add --update-code")
            status = "stopped" if isinstance(error, StoppedError) else "failed"
            with contextlib.suppress(OSError):
                _record_end(recorder, status, error)
                error.result = recorder.state.result()
                if earlier and isinstance(error, SpecError) and not recorder.state.has_trained:
                    # A resumption that was refused leaves the run as it had ended.
                    recorder.record("end", status=earlier["status"], error=earlier["error"])
            error.result = error.result or recorder.state.result()
        raise


def _record_end(recorder: EventWriter, status: str, error: DlctlError | None) -> None:
    from dlctl.views.run_report import write_report  # jinja2 would hold up the start

    recorder.record("end", status=status, error=error and error.to_record())
    with contextlib.suppress(OSError):  # `dlctl report` can write it later
        write_report(recorder.folder)
