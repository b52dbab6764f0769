"""Shows a sweep: as one live table on a terminal, as a line for each change elsewhere."""

from __future__ import annotations

import contextlib
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dlctl.backends.connector import Connector
from dlctl.cli.prompts import pausable_live
from dlctl.cli.render.console import (
    STATUS_STYLES,
    format_metrics,
    one_line,
    plain,
    print_next_commands,
    shell_path,
    warning_text,
)
from dlctl.records.result import RunResult
from dlctl.spec.units import pluralize
from dlctl.sweeps.api import States, Sweep
from dlctl.sweeps.result import SweepResult

_OTHER_LINES = 5


class SweepDisplay:
    """Takes a sweep's updates, and draws the live table."""

    def __init__(self, console: Console, sweep: Sweep) -> None:
        self._console, self._sweep, self._phase = console, sweep, "checking the variants"
        self._states: States = [None] * len(sweep.variants)
        self._printed: dict[int, str] = {}

    def on_phase(self, phase: str) -> None:
        self._phase = phase
        if not self._console.is_interactive:
            self._console.print(phase)

    def on_update(self, states: States) -> None:
        self._states, self._phase = list(states), ""
        for number, state in enumerate(states if not self._console.is_interactive else ()):
            if state and self._printed.get(number) != state.status:
                self._printed[number] = state.status
                name = " ".join(self._sweep.variants[number].overrides)
                self._console.print(plain(f"{name}: {state.status}"), soft_wrap=True)

    def render(self) -> RenderableType:
        result, states = self._sweep.result(self._states), self._states
        counts = Counter(run.status for run in result.runs)
        summary = self._phase or ", ".join(f"{count} {status}" for status, count in counts.items())
        # If there are too many, those that run come first.
        order = sorted(
            range(len(states)), key=lambda n: not states[n] or result.runs[n].status != "running"
        )
        shown = sorted(order[: max(1, self._console.height - _OTHER_LINES)])
        return Group(Text(), _table(result, shown, states), Text(summary, "cyan"))


@contextlib.contextmanager
def sweep_display(console: Console, connector: Connector, sweep: Sweep) -> Iterator[SweepDisplay]:
    display = SweepDisplay(console, sweep)
    if not console.is_interactive:
        yield display
        return
    live = Live(
        console=console, get_renderable=display.render, refresh_per_second=4, transient=True
    )
    with pausable_live(live, connector):
        yield display


def print_sweep(console: Console, sweep: Sweep, result: SweepResult, is_complete: bool) -> None:
    """Print the table, why any variant failed, and the best run."""
    console.print()
    console.print(_table(result, list(range(len(result.runs))), [None] * len(result.runs)))
    for number, run in enumerate(result.runs, 1):
        if run.error and run.status in ("failed", "succeeded"):
            cause = (run.error["message"] or "").partition("\n")[0]
            console.print(plain(f"#{number} {run.status}: {cause}"), soft_wrap=True)
            if run.status == "failed" and run.run_dir:
                console.print(plain(f"  dlctl logs {shell_path(run.run_dir)}"), soft_wrap=True)
    if sweep.finished_before:
        count = pluralize(sweep.finished_before, "variant")
        console.print(f"{count} had ended before. To train one anew, delete its folder.")
    for warning in sweep.warnings:
        console.print(warning_text(warning), soft_wrap=True)
    statuses = {run.status for run in result.runs}
    listing = [(f"dlctl runs --tag {result.tag}", "list the sweep's runs")]
    folder = result.runs[0].run_dir
    if folder and folder.parent != Path("runs").absolute():  # `dlctl runs` looks only there
        listing = [(f"dlctl status {shell_path(folder)}", "the first run")]
    if not is_complete:
        return
    if statuses == {"planned"}:
        checked = pluralize(len(result.runs), "variant")
        console.print(f"\n{checked} checked. To train, run the same command without --dry-run.")
    elif statuses & {"running", "waiting"}:
        console.print("\nThe sweep goes on. To watch it, run the same command without --detach.")
        if sweep.stop_argument:
            listing.append((f"dlctl stop {shlex.quote(sweep.stop_argument)}", "stop the sweep"))
        print_next_commands(console, listing)
    elif not (best := result.best):
        names = ", ".join(dict.fromkeys(name for run in result.runs for name in run.metrics))
        advice = f"To name the best, run the same command with --metric and one of {names}."
        text = advice if names else "No run reported a metric by which to choose the best."
        console.print(plain(f"\n{text}"), soft_wrap=True)
        print_next_commands(console, listing)
    else:
        number, run = next((n, run) for n, run in enumerate(result.runs) if run.run_dir == best)
        score, values = _score(run, result.metric, with_name=True), result.overrides[number]
        end = "lowest" if result.mode == "min" else "highest"
        verdict = plain(f": {score} with {' '.join(values)} (the {end})")
        console.print(Text.assemble("\n", ("best", "bold green"), verdict), soft_wrap=True)
        commands = [(f"dlctl status {shell_path(best)}", "the best run")]
        others = [each for each in result.ranked if each != best]
        if others:
            both = f"{shell_path(best)} {shell_path(others[0])}"
            commands.append((f"dlctl compare {both} --html compare.html", ""))
        print_next_commands(console, commands + [each for each in listing if "--tag" in each[0]])


def _table(result: SweepResult, shown: list[int], states: States) -> Table:
    keys = [each.partition("=")[0] for each in result.overrides[0]]
    short = [key.rpartition(".")[2] for key in keys]
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("#", justify="right")
    for heading in (*(short if len(set(short)) == len(short) else keys), "status"):
        table.add_column(Text(one_line(heading)), overflow="fold")
    for heading in ("steps", result.metric or ""):
        table.add_column(Text(one_line(heading)), justify="right", overflow="fold")
    best = result.best
    for number in shown:
        run, state = result.runs[number], states[number]
        values = (Text(one_line(each.partition("=")[2])) for each in result.overrides[number])
        status, steps = str(run.status), f"{run.steps:,}" if run.steps else ""
        if state and not state.has_ended:
            where = ",".join(state.last_hosts[:2]) if state.tasks else ""
            status = f"{state.phase} on {where}" if where else state.phase.partition(";")[0]
            steps += f"/{state.total_steps:,}" if steps and state.total_steps else ""
        table.add_row(
            str(number + 1),
            *values,
            plain(status, STATUS_STYLES.get(run.status, "")),
            steps,
            _score(run, result.metric),
            style="bold" if best and run.run_dir == best else "",
        )
    return table


def _score(run: RunResult, metric: str | None, with_name: bool = False) -> str:
    if metric not in (metrics := run.all_metrics):
        return ""
    text = format_metrics({metric or "": metrics[metric or ""]})
    return text if with_name else text.rpartition(" ")[2]
