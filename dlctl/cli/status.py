"""The `dlctl status` command, which shows a run's status and progress."""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument, VerboseOption
from dlctl.cli.render.console import make_console, print_json


def status(run: RunArgument, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Show a run's status and progress.

    RUN is a run folder, its name, or `latest`. If the run has no supervisor, this command asks
    the run's hosts.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.summary import print_status
    from dlctl.launch.detached.status import run_status
    from dlctl.records.folder import RunFolder

    state = run_status(RunFolder.find(run), make_connector())
    if json:
        print_json(state.result().to_json())
    else:
        print_status(make_console(stderr=False), state)
