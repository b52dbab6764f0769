"""The `dlctl runs` command, which lists the runs under runs/."""

from __future__ import annotations

import time

from dlctl.cli.options import JsonOption
from dlctl.cli.render.console import make_console, plain, print_json

_MAIN_METRICS = ("eval_accuracy", "eval_loss", "loss")
"""The table shows the first of these that a run has."""


def runs(json: JsonOption = False) -> None:
    """List the runs under runs/.

    The most recently active run comes last. This command connects to no host.
    """
    from rich.table import Table

    from dlctl.cli.render.format import STATUS_STYLES, format_metrics
    from dlctl.launch.detached.status import run_status
    from dlctl.records.folder import RunFolder

    states = [run_status(folder, None) for folder in RunFolder.all()]
    if json:
        return print_json([state.result().to_json() for state in states])
    console = make_console(stderr=False)
    if not states:
        return console.print("There are no runs under runs/. `dlctl train` makes one.")
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in ("run", "status", "steps", "last seen", "result"):
        justify = "right" if name == "steps" else "left"
        table.add_column(name, no_wrap=name != "result", justify=justify, overflow="fold")  # type: ignore[arg-type]
    for state in states:
        main = next((name for name in _MAIN_METRICS if name in state.metrics), None)
        shown: dict[str, float] = {main: state.metrics[main]} if main else {}
        if best := state.best:
            shown[f"best.{best['metric']}"] = best["value"]
        table.add_row(
            plain(state.folder.name),
            plain(state.status, STATUS_STYLES[state.status]),
            "" if state.script else f"{state.step:,}",
            time.strftime("%m-%d %H:%M", time.localtime(state.last_event_at)),
            plain(format_metrics(shown)),
        )
    return console.print(table)
