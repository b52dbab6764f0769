"""The `dlctl logs` command, which prints the output of a run's tasks."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from dlctl.cli.options import RunArgument
from dlctl.cli.render.console import make_console, print_warning
from dlctl.errors import SpecError, did_you_mean


def logs(
    run: RunArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
    task: Annotated[
        str | None,
        typer.Option(metavar="JOB:N", help="Print only this task's output, with no prefix."),
    ] = None,
) -> None:
    """Print the output of a run's tasks.

    RUN is a run folder, its name, or `latest`. If the run has no supervisor on this machine, the
    newest output comes from its hosts.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.display import print_task_output
    from dlctl.cli.render.summary import print_end_of_logs
    from dlctl.launch.detached.attach import follow_run
    from dlctl.launch.detached.status import run_status
    from dlctl.protocol.events import Event
    from dlctl.records.event_log import read_state
    from dlctl.records.event_writer import text_for_log
    from dlctl.records.folder import RunFolder
    from dlctl.records.logs import LogReader
    from dlctl.records.slurm_job import SlurmJob

    folder, console = RunFolder.find(run), make_console(stderr=False)
    connector = make_connector()
    if (job := SlurmJob.of(folder)) and not job.outcome:
        run_status(folder, connector)  # this brings a mirror up to date
    known = list(LogReader(folder).tasks())
    name = task and task.removeprefix("/job:").replace("/task:", ":")
    is_queued = job and not job.outcome and not known
    if name is not None and name not in known and not is_queued:
        hint = did_you_mean(name, known) or f"its tasks are {', '.join(known[:20])}"
        raise SpecError(f"the run has no task {task}", hint)
    reader, state = LogReader(folder, name), read_state(folder)

    def print_new() -> None:
        for task_name, text in reader:
            print_task_output(console, None if name else task_name, text)

    def print_if_output(event: Event, _: object) -> None:
        if event["type"] in ("attached", "output"):
            print_new()

    def print_from_hosts(event: Event) -> None:
        if (logged := text_for_log(event)) and logged[1] and name in (None, logged[0]):
            print_task_output(console, None if name else logged[0], logged[1])

    is_on_hosts = not job and not state.has_ended and (state.detached or state.standbys)
    if follow and is_on_hosts and not state.detached:
        state = run_status(folder, connector)  # a host may have taken over from a dead launcher
    goes_on_alone = is_on_hosts and (state.detached or state.supervisor_host)
    if follow and ((job and not job.outcome) or goes_on_alone):
        follow_run(folder, print_if_output, connector)
        is_on_hosts = False
    while True:
        is_supervised = folder.is_supervised
        print_new()
        if not (follow and is_supervised):
            break
        time.sleep(0.1)
    if is_on_hosts and not is_supervised:
        known_warnings = read_state(folder).warnings
        state = run_status(folder, connector, print_from_hosts)
        for text in state.warnings:
            if text not in known_warnings:
                print_warning(text)
    elif console.is_interactive:
        state = run_status(folder, None)
    if console.is_interactive:  # A pipe gets only the tasks' output.
        print_end_of_logs(console, state)
