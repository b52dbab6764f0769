"""Turns a choice of hosts and settings into the flags of `dlctl train`, and the run they give."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dlctl.launch.gpu_queue.request import on_gpus, with_workers
from dlctl.memory.accounting import task_budgets
from dlctl.memory.messages import Estimate
from dlctl.memory.report import MemoryReport
from dlctl.planning.layouts import Layout
from dlctl.spec.load.overrides import parse_overrides
from dlctl.spec.load.run_file import RunFile, load_run_file
from dlctl.spec.load.spec_file import PathLike
from dlctl.spec.placement.api import place_tasks
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.strategy import StrategySettings

_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")


@dataclass
class Candidate:
    """One way to run, with what is known of its memory."""

    layout: Layout
    settings: dict[str, Any]
    """The settings that `plan` has chosen, by their keys."""
    hosts: list[str]
    overrides: list[str]
    file: RunFile
    placement: Placement
    estimate: Estimate | None = None
    """It is None if the model could not be traced."""

    @property
    def config(self) -> RunConfig:
        return self.file.config

    @property
    def report(self) -> MemoryReport | None:
        budgets = task_budgets(self.placement, self.config)
        return MemoryReport(self.estimate, budgets) if self.estimate else None

    @property
    def fits(self) -> bool:
        return not self.report or self.report.fits is not False

    @property
    def global_batch(self) -> int:
        training = self.config.training
        return len(self.placement.workers) * training.batch_size * training.accumulate


@dataclass(frozen=True)
class CandidateFactory:
    """Makes each candidate by loading the run file with its flags, just as `dlctl train` will."""

    run_file: PathLike
    user_overrides: Sequence[str]
    env: Sequence[str]
    config: RunConfig
    """The user's own settings, with a pretrained model's revision and labels filled in."""
    resources: Mapping[str, Resources]
    gpus: Mapping[str, Sequence[str]]

    def make(self, layout: Layout, settings: Mapping[str, Any]) -> Candidate:
        """Return the candidate, or raise a SpecError if the settings contradict the user's."""
        config, minimum = self.config, self.config.recovery.min_workers
        if self.gpus:
            placed = on_gpus(config, {host: self.gpus[host][:n] for host, n in layout.items()})
        else:
            placed = with_workers(config, layout)
        counts = Counter(placed.cluster.jobs["worker"].values())
        hosts = [address + (f"*{n}" if n > 1 else "") for address, n in counts.items()]

        changes = {k: v for k, v in settings.items() if v != _present_value(config, k)}
        if config.training.nproc_per_node:
            changes["training.nproc_per_node"] = None
        if minimum and minimum > counts.total():
            changes["recovery.min_workers"] = None
        # --hosts replaces the whole cluster, and with it the users, ports and keys.
        cluster = placed.cluster.to_data()
        of_hosts = {host: each for host, each in cluster.get("hosts", {}).items() if host in layout}
        for key, value in ("defaults", cluster.get("defaults")), ("hosts", of_hosts):
            if value:
                changes[f"cluster.{key}"] = value
        kept = [text for text in self.user_overrides if not _is_replaced(text, changes)]
        overrides = kept + [f"{key}={_as_yaml(value)}" for key, value in changes.items()]

        file = load_run_file(self.run_file, hosts=hosts, overrides=overrides, env=self.env)
        known = file.config.model_copy(
            update={"model": config.model, "data": config.data, "environment": config.environment}
        )
        placement = place_tasks(known, self.resources)
        file = dataclasses.replace(file, config=known)
        return Candidate(layout, dict(settings), hosts, overrides, file, placement)


def _present_value(config: RunConfig, key: str) -> Any:
    value: Any = config
    for name in key.split("."):
        value = getattr(value, name)
    if isinstance(value, StrategySettings):
        return {"kind": value.kind} | value.model_dump(exclude_defaults=True)
    return value.model_dump(exclude_defaults=True) if key == "cache" else value


def _is_replaced(text: str, changes: Mapping[str, Any]) -> bool:
    [override] = parse_overrides([text])
    keys = [("cluster",), *(tuple(key.split(".")) for key in changes)]
    return any(override.key[: len(key)] == key for key in keys)


def _as_yaml(value: Any) -> str:
    """Write a value on one line. Plain words get no quotes, which would clutter the command."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(k)}: {_as_yaml(v)}" for k, v in value.items()) + "}"
    is_word = isinstance(value, str) and value.replace("-", "_").isidentifier()
    is_plain = is_word and value.lower() not in _YAML_WORDS and value[0] != "-"
    return value if is_plain else json.dumps(value, ensure_ascii=False)
