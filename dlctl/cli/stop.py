"""The `dlctl stop` command, which makes a run save a checkpoint and end."""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument, VerboseOption
from dlctl.cli.render.console import make_console, print_json
from dlctl.errors import DlctlError
from dlctl.records.result import RunResult


def stop(run: RunArgument, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Save a checkpoint, and stop a run.

    RUN is a run folder, its name, or `latest`. To continue the run later, use
    `dlctl train --resume RUN`. A sweep's tag stops that whole sweep.
    """
    from dlctl.cli.prompts import make_connector, spinner
    from dlctl.cli.render.summary import print_status
    from dlctl.launch.detached.attach import follow_run
    from dlctl.launch.detached.status import run_status
    from dlctl.records import sweep_lock
    from dlctl.records.event_log import read_state
    from dlctl.records.folder import RunFolder
    from dlctl.records.slurm_job import SlurmJob

    if locks := sweep_lock.running_sweeps(str(run)):
        with spinner("saving and stopping", make_connector()):
            sweep_lock.stop_sweeps(locks)
        _print_stopped("the sweep has stopped; to continue, run the same `dlctl sweep` again", json)
        return
    folder = RunFolder.find(run)
    if sweep_lock.waits_for_its_sweep(folder):
        folder.sweep.unlink(missing_ok=True)
    is_supervised, state = folder.is_supervised, read_state(folder)
    is_queued = (job := SlurmJob.of(folder)) and not job.outcome
    if is_supervised or is_queued or (state.tasks and state.launches and not state.has_ended):
        folder.stop_request.touch()
        with spinner("saving and stopping", connector := make_connector()):
            try:
                state = follow_run(folder, lambda *_: None, connector, stopping=True)
            except DlctlError:
                if folder.events.exists():
                    raise
                _print_stopped("stopped before any task had started", json)
                return
    else:
        state = run_status(folder, None)
    print_status(make_console(stderr=json), state)
    if json:
        print_json(state.result().to_json())


def _print_stopped(message: str, json: bool) -> None:
    """Report a stop that has no run's status to show."""
    make_console(stderr=json).print(message)
    if json:
        print_json(RunResult("stopped").to_json())
