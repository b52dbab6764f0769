"""Prints the progress and the result of `dlctl plan`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from dlctl.backends.connector import Connector
from dlctl.cli.prompts import pausable_live
from dlctl.cli.render.cluster_check import format_bandwidth
from dlctl.cli.render.console import make_console, plain, print_next_commands, warning_text
from dlctl.cli.render.format import format_speed
from dlctl.planning.result import PlanOption, PlanResult
from dlctl.spec.run.strategy import ALL_REDUCE
from dlctl.spec.units import format_duration, format_size


@contextlib.contextmanager
def plan_progress(connector: Connector) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the present phase: beside a spinner, or as a line in a log."""
    console = make_console(stderr=True)
    if not console.is_interactive:
        yield lambda phase: console.print(plain(phase), soft_wrap=True)
        return
    spinner = Spinner("dots", "starting")
    with pausable_live(Live(spinner, console=console, transient=True), connector):
        yield lambda phase: spinner.update(text=plain(phase))


def print_plan(console: Console, result: PlanResult) -> None:
    for warning in [*(f"left out: {why}" for why in result.left_out.values()), *result.warnings]:
        console.print(warning_text(warning), soft_wrap=True)
    if result.links:
        slowest = min(result.links, key=lambda link: link["bytes_per_second"])
        speed = format_bandwidth(slowest["bytes_per_second"])
        console.print(
            plain(f"The slowest link, {slowest['from']} to {slowest['to']}, has {speed}.")
        )
    console.print("", _table(result.options), "")
    for line in [*_changes(result.options), *_verdict(result.options)]:
        console.print(plain(line), soft_wrap=line.startswith(" "))
    assert result.command
    print_next_commands(console, [(result.command, "")])


def _table(options: list[PlanOption]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 1), collapse_padding=True)
    for heading in "", "hosts", "how":
        table.add_column(heading, overflow="fold", header_style="dim")
    for heading in "batch", "memory", "step", "examples/s", "finish":
        table.add_column(heading, justify="right", no_wrap=True, header_style="dim")
    for number, option in enumerate(options, 1):
        batch = f"{option.batch_size:,}" + (f"×{option.accumulate}" * (option.accumulate > 1))
        memory = "" if option.required_bytes is None else format_size(option.required_bytes)
        figures = ["", "does not fit", ""]
        if seconds := option.step_seconds:
            figures = [
                f"{1000 * seconds:.3g}ms" if seconds < 0.9995 else format_duration(seconds),
                format_speed(option.examples_per_second).removesuffix(" examples/s"),
                format_duration(option.total_seconds) if option.total_seconds else "",
            ]
        cells = [number, ", ".join(option.hosts), _how(option), batch, memory, *figures]
        table.add_row(*map(plain, cells), style="" if option.fits else "dim")
    return table


def _how(option: PlanOption) -> str:
    words = ["all-reduce" if option.strategy == ALL_REDUCE else "averaging"]
    words = ["one worker"] if option.workers == 1 else words
    words += [f"sharded over {option.sharding}"] * (option.sharding != "none")
    return ", ".join(words + ["recomputing"] * option.recomputes)


def _changes(options: list[PlanOption]) -> Iterator[str]:
    numbers = defaultdict(list)
    for number, option in enumerate(options, 1):
        for change in option.changes if option.fits else ():
            numbers[change].append(str(number))
    for change, each in numbers.items():
        subject = f"Options {', '.join(each)} change" if each[1:] else f"Option {each[0]} changes"
        yield f"{subject} the maths: {change}."


def _verdict(options: list[PlanOption]) -> Iterator[str]:
    fitting = [option for option in options if option.fits]
    best = fitting[0]
    single = next((option for option in fitting if len(option.hosts) == 1), None)
    several = next((option for option in fitting if len(option.hosts) > 1), None)
    exact = next((option for option in fitting if option.exact), None)
    if single and several and best is single:
        count, factor = len(several.hosts), _factor(single, several)
        yield f"One host beats {'two' if count == 2 else count} here: it is {factor} as fast."
    elif single:
        alone = f", {_factor(best, single)} as fast as one host" if several else ""
        yield f"Option 1 is the fastest{alone}."
    else:
        is_too_large = any(len(option.hosts) == 1 for option in options)
        yield "Option 1 is the fastest." + " The run does not fit on one host." * is_too_large
    if exact and exact is not best:
        yield f"For all-reduce's maths, the fastest is option {options.index(exact) + 1}, with:"
        yield f"  {exact.flags}"


def _factor(faster: PlanOption, slower: PlanOption) -> str:
    assert faster.examples_per_second and slower.examples_per_second
    return f"{faster.examples_per_second / slower.examples_per_second:.2f} times"
