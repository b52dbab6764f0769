"""dlctl cluster"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dlctl.cli.options import AcceptKeysOption, HostsOption, JsonOption, SpecArgument
from dlctl.cli.render.console import make_console, plain, print_json, print_warning
from dlctl.errors import SpecError, did_you_mean

if TYPE_CHECKING:
    from dlctl.spec.cluster.address import TaskName
    from dlctl.spec.cluster.config import ClusterConfig

_FORMATS = ("table", "yaml", "json", "pbtxt", "tf-config")
_COLUMNS = ("task", "rank", "address", "settings")
_MOST_FOLDED_ROWS = 500
_MOST_FOLDED_CHARACTERS = 100_000

cluster = typer.Typer(help="Look at a cluster spec, or check its hosts.")


@cluster.command()
def show(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A cluster spec, or a run file.")],
    format: Annotated[str, typer.Option(metavar="|".join(_FORMATS))] = "table",
    task: Annotated[
        str | None, typer.Option(metavar="JOB:N", help="Write this task's ServerDef or TF_CONFIG.")
    ] = None,
) -> None:
    """Check a cluster spec of any form, and write it in another. Connects to no host."""
    from dlctl.spec.cluster import writers as cluster_text
    from dlctl.spec.load.spec_file import load_cluster
    from dlctl.spec.parse.yaml_io import dump_yaml

    if (format := format.lower()) not in _FORMATS:
        hint = did_you_mean(format, _FORMATS) or f"use {', '.join(_FORMATS)}"
        raise SpecError(f"--format {format}: not a choice", hint)
    if task and format == "yaml":
        raise SpecError("--task has no effect on yaml", "use pbtxt, json, tf-config or table")
    config, notes = load_cluster(spec, None)
    own = _task_in(config, task) if task else None
    for note in notes:
        print_warning(note)
    match format:
        case "table":
            _print_table(config, own)
        case "yaml":
            print(dump_yaml(config.to_data()), end="")
        case "json":
            print_json(cluster_text.as_definition(config, own) if own else config.to_data())
        case "pbtxt":
            print(cluster_text.as_text_proto(config, own), end="")
        case "tf-config":
            print(cluster_text.as_tf_config(config, own))


@cluster.command()
def check(
    spec: SpecArgument = None,
    hosts: HostsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
) -> None:
    """Connect, and report how fit each host is, and the links between them. Trains nothing."""
    from dlctl.cli.prompts import make_dialer, spinner
    from dlctl.cli.render.cluster_check import print_cluster_check
    from dlctl.hosts.cluster_check import check_cluster
    from dlctl.spec.load.spec_file import load_cluster

    config, notes = load_cluster(spec, hosts)
    with spinner("checking the hosts", dialer := make_dialer(accept_new_host_keys)):
        found = check_cluster(config, dialer)
    found.warnings[:0] = notes
    print_cluster_check(make_console(stderr=json), found)
    for warning in found.warnings:
        print_warning(warning)
    if found.error:
        found.error.result = found
        raise found.error
    if json:
        print_json(found.to_json())


def _task_in(config: ClusterConfig, text: str) -> TaskName:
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
    if len(rows) > _MOST_FOLDED_ROWS or size > _MOST_FOLDED_CHARACTERS:
        _print_long_table(rows)
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False, header_style="dim")
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(plain, row))
    make_console(stderr=False).print(table)


def _print_long_table(rows: list[tuple[str, ...]]) -> None:
    """Print in plain columns, as rich is slow. An address's settings are shown once."""
    widths = [max(len(row[column]) for row in [_COLUMNS, *rows]) for column in range(3)]
    form = "  ".join(f"{{:{width}}}" for width in widths) + "  {}"
    seen, lines = set(), []
    for task, rank, address, settings in [_COLUMNS, *rows]:
        shown = "" if not settings else "as above" if address in seen else plain(settings).plain
        lines.append(form.format(task, rank, address, shown).rstrip())
        seen.add(address)
        if len(lines) == 1000:  # few writes, and no second copy of the whole table
            print("\n".join(lines))
            lines.clear()
    if lines:
        print("\n".join(lines))


def _rows(config: ClusterConfig, only: TaskName | None) -> list[tuple[str, ...]]:
    from dlctl.spec.cluster.address import LOCALHOST

    training, ranks = set(config.training_jobs()), itertools.count()
    described: dict[tuple[str | None, str | None], str] = {}
    rows: list[tuple[str, ...]] = []
    for name, address in config.tasks().items():
        rank = str(next(ranks)) if name.job in training else ""
        # All hosts without settings of their own have the same ones.
        is_own = address.host in config.hosts or address.host == LOCALHOST
        if (kind := (address.host if is_own else None, address.user)) not in described:
            given = config.settings_for(address).model_dump(exclude_defaults=True)
            described[kind] = ", ".join(f"{key} {_shown(key, v)}" for key, v in given.items())
        if only is None or only == name:
            rows.append((str(name), rank, str(address), described[kind]))
    return rows


def _shown(key: str, value: object) -> str:
    from dlctl.spec.units import format_size

    if isinstance(value, int) and key.endswith("memory"):
        return format_size(value)
    return " ".join(value) if isinstance(value, list | dict) else str(value)
