"""dlctl status"""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.output import make_console, print_json


def status(run: RunArgument, json: JsonOption = False) -> None:
    """Show how a run stands."""
    from dlctl.cli.summary import print_standing
    from dlctl.cli.terminal import make_dialer
    from dlctl.launch.standing import standing_of
    from dlctl.records.folder import RunFolder

    state = standing_of(RunFolder.find(run), make_dialer())
    if json:
        print_json(state.result().to_json())
    else:
        print_standing(make_console(stderr=False), state)
