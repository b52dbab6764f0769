"""dlctl stop"""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.output import make_console, print_json
from dlctl.errors import DlctlError
from dlctl.records.result import RunResult


def stop(run: RunArgument, json: JsonOption = False) -> None:
    """Have a run save a checkpoint and end. It can be resumed."""
    from dlctl.cli.summary import print_standing
    from dlctl.cli.terminal import make_dialer, spinning
    from dlctl.launch.follow import follow
    from dlctl.launch.standing import standing_of
    from dlctl.records.events import state_of
    from dlctl.records.folder import RunFolder

    folder = RunFolder.find(run)
    is_supervised, state = folder.is_supervised, state_of(folder)
    if is_supervised or (state.tasks and state.launches and not state.has_ended):
        folder.stop_request.touch()
        with spinning("saving and stopping", dialer := make_dialer()):
            try:
                state = follow(folder, lambda *_: None, dialer, stopping=True)
            except DlctlError:
                if folder.events.exists():
                    raise
                make_console(stderr=json).print("stopped before any task had started")
                return print_json(RunResult("stopped").to_json()) if json else None
    else:
        state = standing_of(folder, None)
    print_standing(make_console(stderr=json), state)
    return print_json(state.result().to_json()) if json else None
