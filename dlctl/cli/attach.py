"""dlctl attach"""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.render import github
from dlctl.cli.render.console import make_console, print_json, shell_path
from dlctl.errors import StoppedError


def attach(run: RunArgument, json: JsonOption = False) -> None:
    """Watch a run to its end, taking over if it has no supervisor. Ctrl-C leaves it running."""
    from dlctl.cli.prompts import make_dialer
    from dlctl.cli.render.display import run_display
    from dlctl.cli.render.summary import print_result
    from dlctl.launch.detached.attach import follow_run
    from dlctl.launch.detached.status import run_status
    from dlctl.records.folder import NEVER_STARTED_HINT, RunFolder

    folder, console = RunFolder.find(run), make_console(stderr=json)
    dialer = make_dialer()
    state = run_status(folder, dialer)
    if state.status == "stopped" and not state.has_ended:
        hint = (
            f"go on from its last checkpoint with: dlctl train --resume {shell_path(folder.path)}"
        )
        hint = NEVER_STARTED_HINT if folder.never_started else hint
        stopped = StoppedError("the run stopped when its launcher ended", hint)
        stopped.result = state.result()
        raise stopped
    with run_display(console, dialer) as display:
        try:
            state = follow_run(folder, display, dialer)
        except StoppedError as left:
            left.message = "no longer watching; the run goes on"
            left.hints = [f"to end it: dlctl stop {shell_path(folder.path)}"]
            left.result = display.state.result()
            raise
    if state.status == "succeeded":
        print_result(console, state)
    state.raise_failure()
    github.write_step_summary(state.result())
    if json:
        print_json(state.result().to_json())
