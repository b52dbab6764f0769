"""Shows a run while it trains: as a live view on a terminal, and as plain lines elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from dlctl.backends.connector import Connector
from dlctl.cli.prompts import pausable_live
from dlctl.cli.render.console import plain, print_wrapped, warning_text, without_control_codes
from dlctl.cli.render.data_preview import preview_lines
from dlctl.cli.render.format import memory_line, metrics_line, progress_line
from dlctl.cli.render.github import workflow_commands_disabled
from dlctl.cli.render.live_view import live_view
from dlctl.protocol.events import Event
from dlctl.records.state import RunState
from dlctl.spec.units import format_duration, pluralize

_PLAIN_PROGRESS_SECONDS = 10
# torch prints this for any address that has no reverse DNS name. The task's log still has it.
_HARMLESS_WARNING = "[c10d] The hostname of the client socket cannot be retrieved"


class RunDisplay:
    """Prints a run's events as lines. On a terminal, a live view is drawn below those lines."""

    def __init__(self, console: Console, live: bool) -> None:
        self.state = RunState(Path())
        self._console, self._live = console, live
        self._last_progress_time = 0.0

    def __call__(self, event: Event, state: RunState) -> None:
        self.state = state
        # A failed write, such as to a terminal that has closed, must not end the training.
        with contextlib.suppress(OSError):
            if event["type"] == "output":
                shown = [
                    line for line in _visible_lines(event["text"]) if _HARMLESS_WARNING not in line
                ]
                _print_lines(self._console, event["task"], shown)
            elif lines := list(self._lines(event, state)):
                print_wrapped(self._console, lines)

    def render(self) -> RenderableType:
        return live_view(self.state, self._console.size, self._console.options.ascii_only)

    def _lines(self, event: Event, state: RunState) -> Iterator[Text]:
        match event["type"]:
            case "fault" if event["goes_on"]:
                error = event["error"]
                if event["is_hang"] and error["traceback"]:
                    yield plain(error["traceback"].rstrip())
                yield Text.assemble(("fault: ", "bold yellow"), plain(error["message"]))
            case "regrouping" if event["why"] == "stopping":
                how = "signalling the script" if state.script else "saving a checkpoint"
                yield plain(f"{how}, then stopping; a second Ctrl-C stops at once")
            case "running" if state.script and state.generation:
                yield plain(
                    f"starting {state.script} again on {pluralize(len(state.tasks), 'task')}"
                )
            case "waiting":
                reason = f": {event['reason']}" if "reason" in event else ""
                yield plain(f"{state.phase}, for up to {format_duration(event['seconds'])}{reason}")
            case "slurm" | "queued":
                yield plain(event["text"])
            case "supervisor" if "on" in event:
                yield plain(f"{event['on']} took over supervision while this machine was away")
            case "growing":
                yield plain(f"{', '.join(event['hosts'])} can take part again")
            case "outage":
                lost = "no host answers, so this machine may be offline; trying again"
                yield plain("the hosts answer again" if event["over"] else lost)
            case "plan" if state.generation:
                workers = sum(task.role == "worker" for task in state.tasks.values())
                yield plain(
                    f"going on from step {state.step:,} with {pluralize(workers, 'worker')}"
                )
            case "warning":
                yield warning_text(event["text"])
            case "preview":
                yield from preview_lines(event["preview"])
            case "memory":
                yield plain(memory_line(event["report"]))
            case "metrics" if event["source"] not in ("hook", "script"):
                yield plain(metrics_line(event))
            case "phase" if not self._live:
                yield plain(event["phase"])
            case "running" if not self._live:
                yield plain(state.phase)
            case "generation" if not self._live:
                for name, task in state.tasks.items():
                    yield plain(f"{name} on {task.host}, {task.device}")
            case "progress" if not self._live:
                if event["time"] - self._last_progress_time >= _PLAIN_PROGRESS_SECONDS:
                    self._last_progress_time = event["time"]
                    yield plain(progress_line(state))


def print_task_output(console: Console, task: str | None, text: str) -> None:
    """Print a task's output, with the task's name before each line."""
    _print_lines(console, task, _visible_lines(text))


def _visible_lines(text: str) -> list[str]:
    text = text.removesuffix("\n")
    if "\r" in text:  # show only the last state of a progress bar
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return without_control_codes(text).split("\n")


def _print_lines(console: Console, task: str | None, lines: list[str]) -> None:
    """Give rich one finished string, because laying out each line is too slow for a long log."""
    prefix = f"[{task}] " if task else ""
    if console.color_system:
        prefix = Style(dim=True).render(prefix)
    if lines:
        text = prefix + f"\n{prefix}".join(lines) + "\n"
        console.print(Segments([Segment(text)]), soft_wrap=True)


@contextlib.contextmanager
def run_display(console: Console, connector: Connector) -> Iterator[RunDisplay]:
    """Yield a listener for a run's events. On a terminal, show the live view meanwhile."""
    display = RunDisplay(console, live=console.is_interactive)
    if not console.is_interactive:
        with workflow_commands_disabled(console.file):
            yield display
        return
    live = Live(
        console=console,
        get_renderable=display.render,
        refresh_per_second=5,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with pausable_live(live, connector):
        yield display
