"""The `dlctl attach` command, which watches a detached run."""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument, VerboseOption
from dlctl.cli.render import github
from dlctl.cli.render.console import make_console, print_json, shell_path
from dlctl.errors import StoppedError


def attach(run: RunArgument, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Watch a detached run until it ends.

    RUN is a run folder, its name, or `latest`. If the run has no supervisor, this command starts
    one. Ctrl-C leaves the run running.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.display import run_display
    from dlctl.cli.render.summary import print_result
    from dlctl.launch.detached.attach import follow_run
    from dlctl.launch.detached.status import run_status
    from dlctl.records.folder import NEVER_STARTED_HINT, RunFolder

    folder, console = RunFolder.find(run), make_console(stderr=json)
    connector = make_connector()
    state = run_status(folder, connector)
    if state.status == "stopped" and not state.has_ended:
        resume = f"dlctl train --resume {shell_path(folder.path)}"
        hint = f"go on from its last checkpoint with: {resume}"
        if folder.never_started:
            hint = NEVER_STARTED_HINT
        stopped = StoppedError("the run stopped when its launcher ended", hint)
        stopped.result = state.result()
        raise stopped
    with run_display(console, connector) as display:
        try:
            state = follow_run(folder, display, connector)
        except StoppedError as interrupt:
            interrupt.message = "no longer watching; the run goes on"
            interrupt.hints = [f"to end it: dlctl stop {shell_path(folder.path)}"]
            interrupt.result = display.state.result()
            raise
    if state.status == "succeeded":
        print_result(console, state)
    state.raise_failure()
    github.write_step_summary(state.result())
    if json:
        print_json(state.result().to_json())
