"""The `dlctl logs` command, which prints the output of a run's tasks."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from dlctl.cli.options import RunArgument
from dlctl.cli.render.console import make_console, print_warning, shell_path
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

    RUN is a run folder, or its name under runs/.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.display import print_task_output
    from dlctl.launch.detached.attach import follow_run
    from dlctl.launch.detached.status import run_status
    from dlctl.protocol.events import Event
    from dlctl.records.event_log import read_state
    from dlctl.records.folder import RunFolder
    from dlctl.records.logs import LogReader
    from dlctl.records.slurm_job import SlurmJob

    folder, console = RunFolder.find(run), make_console(stderr=False)
    if (job := SlurmJob.of(folder)) and not job.outcome:
        run_status(folder, connector := make_connector())  # this brings a mirror up to date
    known = list(LogReader(folder).tasks())
    name = task and task.removeprefix("/job:").replace("/task:", ":")
    is_queued = job and not job.outcome and not known
    if name is not None and name not in known and not is_queued:
        hint = did_you_mean(name, known) or f"its tasks are {', '.join(known[:20])}"
        raise SpecError(f"the run has no task {task}", hint)
    reader = LogReader(folder, name)
    if job and not job.outcome and follow:

        def print_new(event: Event, _: object) -> None:
            for task_name, text in reader if event["type"] in ("attached", "output") else ():
                print_task_output(console, None if name else task_name, text)

        follow_run(folder, print_new, connector)
    while True:
        is_supervised = folder.is_supervised
        for task_name, text in reader:
            print_task_output(console, None if name else task_name, text)
        if not (follow and is_supervised):
            break
        time.sleep(0.1)
    if not is_supervised and (state := read_state(folder)).detached and not state.has_ended:
        print_warning(
            f"the run has no supervisor; `dlctl attach {shell_path(folder.path)}` gets the rest"
        )
