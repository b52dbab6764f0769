"""The `dlctl stacks` command, which shows where each task of a run is."""

from __future__ import annotations

import dataclasses

from dlctl.cli.options import JsonOption, RunArgument, VerboseOption
from dlctl.cli.render.console import (
    make_console,
    plain,
    print_json,
    print_next_commands,
    shell_path,
)

_MAX_NAMES = 8


def stacks(run: RunArgument, json: JsonOption = False, verbose: VerboseOption = False) -> None:
    """Print the Python stack of every task.

    RUN is a run folder, its name, or `latest`. Tasks with equal stacks are grouped, and the
    smallest group comes last, as it is usually the one that the others wait for. The run goes on.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.launch.stacks import read_stacks
    from dlctl.records.folder import RunFolder
    from dlctl.spec.units import pluralize

    folder = RunFolder.find(run)
    tasks = read_stacks(folder, make_connector())
    if json:
        print_json({"tasks": [dataclasses.asdict(task) for task in tasks]})
        return
    groups: dict[str, list[str]] = {}
    for task in tasks:
        text = task.stack.partition("\n")[2] or f"  {task.problem}\n"
        groups.setdefault(text, []).append(f"{task.task} on {task.host}")
    console = make_console(stderr=False)
    for text, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        more = f" and {len(names) - _MAX_NAMES} more" if names[_MAX_NAMES:] else ""
        console.print(plain(", ".join(names[:_MAX_NAMES]) + more, "bold"), soft_wrap=True)
        console.print(plain(text), soft_wrap=True)
    summary = f"{pluralize(len(tasks), 'task')} in {pluralize(len(groups), 'place')}"
    console.print(f"{summary}; the most recent call is last")
    if console.is_interactive:  # A pipe gets only the stacks, for diff or a bug report.
        purposes = {"logs": "read what the tasks printed", "stop": "end the run"}
        commands = [
            (f"dlctl {verb} {shell_path(folder.path)}", why) for verb, why in purposes.items()
        ]
        print_next_commands(console, commands)
