"""dlctl attach"""

from __future__ import annotations

from dlctl.cli import github
from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.output import make_console, print_json, typed
from dlctl.errors import StoppedError


def attach(run: RunArgument, json: JsonOption = False) -> None:
    """Watch a run to its end, taking over if it has no supervisor. Ctrl-C leaves it running."""
    from dlctl.cli.display import watching
    from dlctl.cli.summary import print_ending
    from dlctl.cli.terminal import make_dialer
    from dlctl.launch.follow import follow
    from dlctl.launch.standing import standing_of
    from dlctl.records.folder import NEVER_BEGAN_HINT, RunFolder

    folder, console = RunFolder.find(run), make_console(stderr=json)
    dialer = make_dialer()
    state = standing_of(folder, dialer)
    if state.status == "stopped" and not state.has_ended:
        hint = f"go on from its last checkpoint with: dlctl train --resume {typed(folder.path)}"
        hint = NEVER_BEGAN_HINT if folder.never_began else hint
        stopped = StoppedError("the run stopped when its launcher ended", hint)
        stopped.result = state.result()
        raise stopped
    with watching(console, dialer) as display:
        try:
            state = follow(folder, display, dialer)
        except StoppedError as left:
            left.message = "no longer watching; the run goes on"
            left.hints = [f"to end it: dlctl stop {typed(folder.path)}"]
            left.result = display.state.result()
            raise
    if state.status == "succeeded":
        print_ending(console, state)
    state.raise_failure()
    github.summarise(state.result())
    if json:
        print_json(state.result().to_json())
