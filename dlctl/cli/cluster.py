"""The `dlctl cluster show` and `dlctl cluster check` commands."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dlctl.cli.options import AcceptKeysOption, HostsOption, JsonOption, SpecArgument, VerboseOption
from dlctl.cli.render.console import (
    make_console,
    plain,
    print_json,
    print_next_commands,
    print_warning,
    train_arguments,
)
from dlctl.errors import SpecError, did_you_mean

if TYPE_CHECKING:
    from dlctl.spec.cluster.address import TaskName
    from dlctl.spec.cluster.config import ClusterConfig

_FORMATS = ("table", "yaml", "json", "pbtxt", "tf-config")
_COLUMNS = ("task", "rank", "address", "settings")
# Larger tables are printed without rich, which is slow to lay them out.
_MAX_RICH_ROWS = 500
_MAX_RICH_CHARACTERS = 100_000
_LINES_PER_WRITE = 1000

cluster = typer.Typer(help="Show a cluster spec, or check its hosts.")


@cluster.command()
def show(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", hidden=True)],
    format: Annotated[
        str, typer.Option(metavar="NAME", help=f"Print in this format: {', '.join(_FORMATS)}.")
    ] = "table",
    task: Annotated[
        str | None,
        typer.Option(metavar="JOB:N", help="Print only this task's row, ServerDef or TF_CONFIG."),
    ] = None,
) -> None:
    """Validate a cluster spec, and print it in any format.

    SPEC is a cluster spec in any supported format, or a run file. This command connects to no host.
    """
    from dlctl.spec.cluster import writers
    from dlctl.spec.load.spec_file import load_cluster
    from dlctl.spec.parse.yaml_io import dump_yaml

    if (format := format.lower()) not in _FORMATS:
        hint = did_you_mean(format, _FORMATS) or f"use {', '.join(_FORMATS)}"
        raise SpecError(f"--format {format}: not a choice", hint)
    if task and format == "yaml":
        raise SpecError("--task has no effect on yaml", "use pbtxt, json, tf-config or table")
    config, warnings = load_cluster(spec, None)
    selected = _find_task(config, task) if task else None
    for warning in warnings:
        print_warning(warning)
    match format:
        case "table":
            _print_table(config, selected)
            if config.slurm and not selected:
                settings = config.slurm.model_dump(exclude_none=True).items()
                text = ", ".join(f"{k} {_format_setting(k, v)}" for k, v in settings if v != [])
                make_console(stderr=False).print(plain(f"\nslurm: {text}"), soft_wrap=True)
        case "yaml":
            print(dump_yaml(config.to_data()), end="")
        case "json":
            print_json(writers.as_definition(config, selected) if selected else config.to_data())
        case "pbtxt":
            print(writers.as_text_proto(config, selected), end="")
        case "tf-config":
            print(writers.as_tf_config(config, selected))


@cluster.command()
def check(
    spec: SpecArgument = None,
    hosts: HostsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Test each host, and the links between the hosts.

    SPEC is a cluster spec or a run file. You may name the hosts with --hosts instead. This
    command connects, reports each host's Python, torch and GPUs, and trains nothing.
    """
    from dlctl.cli.prompts import make_connector, spinner
    from dlctl.cli.render.cluster_check import print_cluster_check
    from dlctl.hosts.cluster_check import check_cluster
    from dlctl.spec.load.spec_file import load_cluster

    config, warnings = load_cluster(spec, hosts)
    with spinner("checking the hosts", connector := make_connector(accept_new_host_keys)):
        result = check_cluster(config, connector)
    result.warnings[:0] = warnings
    print_cluster_check(make_console(stderr=json), result)
    for warning in result.warnings:
        print_warning(warning)
    if result.error:
        result.error.result = result
        raise result.error
    if json:
        print_json(result.to_json())
    else:
        arguments = shlex.join(train_arguments(spec, hosts))
        purposes = {"plan": "find the fastest way", "train": "train there"}
        commands = [(f"dlctl {verb} {arguments}", why) for verb, why in purposes.items()]
        print_next_commands(make_console(stderr=False), commands)


def _find_task(config: ClusterConfig, text: str) -> TaskName:
    from dlctl.spec.base import InvalidValue
    from dlctl.spec.cluster.address import TaskName

    try:
        task = TaskName.parse(text)
    except InvalidValue as problem:
        raise SpecError(f"--task: {problem.text}", *problem.hints) from None
    return config.server_def(task.job, task.index).task


def _print_table(config: ClusterConfig, only: TaskName | None) -> None:
    from rich.table import Table

    rows = _rows(config, only)
    size = sum(len(cell) for row in rows for cell in row)
    if len(rows) > _MAX_RICH_ROWS or size > _MAX_RICH_CHARACTERS:
        _print_long_table(rows)
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False, header_style="dim")
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(plain, row))
    make_console(stderr=False).print(table)


def _print_long_table(rows: list[tuple[str, ...]]) -> None:
    """Print the rows as plain columns. The settings of each address are shown only once."""
    widths = [max(len(row[column]) for row in [_COLUMNS, *rows]) for column in range(3)]
    template = "  ".join(f"{{:{width}}}" for width in widths) + "  {}"
    seen, lines = set(), []
    for task, rank, address, settings in [_COLUMNS, *rows]:
        shown = "" if not settings else "as above" if address in seen else plain(settings).plain
        lines.append(template.format(task, rank, address, shown).rstrip())
        seen.add(address)
        if len(lines) == _LINES_PER_WRITE:  # avoids a second copy of the whole table
            print("\n".join(lines))
            lines.clear()
    if lines:
        print("\n".join(lines))


def _rows(config: ClusterConfig, only: TaskName | None) -> list[tuple[str, ...]]:
    from dlctl.spec.cluster.address import LOCALHOST

    training, ranks = set(config.training_jobs()), itertools.count()
    descriptions: dict[tuple[str | None, str | None], str] = {}
    rows: list[tuple[str, ...]] = []
    for name, address in config.tasks().items():
        rank = str(next(ranks)) if name.job in training else ""
        # Hosts that have no entry under `hosts` all share the defaults, so describe those once.
        has_entry = address.host in config.hosts or address.host == LOCALHOST
        if (cache_key := (address.host if has_entry else None, address.user)) not in descriptions:
            settings = config.settings_for(address).model_dump(exclude_defaults=True)
            descriptions[cache_key] = ", ".join(
                f"{key} {_format_setting(key, v)}" for key, v in settings.items()
            )
        if only is None or only == name:
            rows.append((str(name), rank, str(address), descriptions[cache_key]))
    return rows


def _format_setting(key: str, value: object) -> str:
    from dlctl.spec.units import format_size

    if isinstance(value, int) and key.endswith("memory"):
        return format_size(value)
    return " ".join(value) if isinstance(value, list | dict) else str(value)
