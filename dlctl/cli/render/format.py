"""Formats a run's numbers for the live view, the plain lines and the summary."""

from __future__ import annotations

from dlctl.cli.render.console import format_metrics
from dlctl.protocol.events import ModelDump
from dlctl.protocol.task_events import MetricsEvent
from dlctl.records.state import RunState
from dlctl.spec.units import format_duration, format_size


def metrics_line(event: MetricsEvent) -> str:
    return f"epoch {event['epoch'] + 1}  step {event['step']:,}  {format_metrics(event['values'])}"


def format_step(state: RunState) -> str:
    return f"step {state.step:,}" + (f"/{state.total_steps:,}" if state.total_steps else "")


def format_time_left(state: RunState) -> str:
    return "" if state.seconds_left is None else f"{format_duration(state.seconds_left)} left"


def format_speed(examples_per_second: float | None) -> str:
    if examples_per_second is None:
        return ""
    return f"{examples_per_second:,.{0 if examples_per_second >= 100 else 1}f} examples/s"


def format_rate(state: RunState) -> str:
    """Return the run's recent speed. A script's examples cannot be seen, but its steps can."""
    if not state.script:
        return format_speed(state.examples_per_second)
    rate = state.steps_per_second
    return "" if rate is None else f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"


def progress_line(state: RunState) -> str:
    loss = format_metrics({"loss": state.losses[-1]}) if state.losses else ""
    parts = [
        format_step(state),
        loss,
        format_rate(state),
        format_time_left(state),
    ]
    return "  ".join(filter(None, parts))


def memory_line(report: ModelDump) -> str:
    needed = f"a worker needs about {format_size(report['required_bytes'])}"
    if report["fits"] and report["budget_bytes"]:
        needed = f"fits; {needed} of {format_size(report['budget_bytes'])}"
    sharding = report.get("sharding")
    return f"memory: {needed}" + (f"\nsharding: {sharding['summary']}" if sharding else "")
