"""This module finds a run's bottleneck from where its workers' time went, and suggests a fix."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median

from dlctl.protocol.events import ModelDump
from dlctl.records.task_state import TaskState
from dlctl.spec.run.script import AnyConfig, ScriptConfig
from dlctl.spec.run.strategy import StrategySettings

_SPAN_KINDS = ("data", "compute", "communication", "waiting")
_MIN_SECONDS = 1.0
"""A run that trained for less than this on each worker gets no advice."""
_STRAGGLER_FACTOR = 1.5
PLAN_ADVICE = "`dlctl plan` measures which hosts and settings are fastest"


def recorded_settings(config: AnyConfig) -> ModelDump:
    """Return the settings that the advice and the summary depend on, for the `run` event."""
    if isinstance(config, ScriptConfig):
        return {"script": config.script.title}
    sections = {"data": {"loaders", "storage"}, "training": {"epochs", "steps"}}
    return config.model_dump(include={"strategy": True, **sections})


def find_bottleneck(tasks: Mapping[str, TaskState], settings: ModelDump) -> list[str]:
    """Return the finding followed by its remedies, or nothing if the time went into computing."""
    workers = {name: task for name, task in tasks.items() if task.role == "worker"}
    spent = _total_seconds(workers.values())
    if not (workers and settings) or spent.total() < _MIN_SECONDS * len(workers):
        return []
    share = {kind: spent[kind] / spent.total() for kind in _SPAN_KINDS}
    # These settings were validated when the run began, perhaps by another release.
    strategy = StrategySettings.model_construct(**settings["strategy"])
    if straggler := _find_straggler(workers, strategy):
        return straggler
    if (sync_share := share["communication"] + share["waiting"]) > 0.5:
        finding = f"{sync_share:.0%} of the workers' time went into communication and waiting"
        on_one_host = len({task.host for task in workers.values()}) == 1
        return [finding, strategy.traits.communication_advice(on_one_host), PLAN_ADVICE]
    if share["data"] > 0.4:
        finding = f"{share['data']:.0%} of the workers' time went into waiting for data"
        loaders = max(2, 2 * settings["data"]["loaders"])
        storage_hint = (
            ", or for examples that are not random, --set data.storage=memory"
            if settings["data"]["storage"] == "none"
            else ""
        )
        return [finding, f"try --set data.loaders={loaders}{storage_hint}"]
    return []


def _total_seconds(tasks: Iterable[TaskState]) -> Counter[str]:
    spent: Counter[str] = Counter()
    for task in tasks:
        spent.update({kind: task.seconds.get(kind, 0) for kind in _SPAN_KINDS})
    return spent


def _find_straggler(workers: Mapping[str, TaskState], strategy: StrategySettings) -> list[str]:
    """Look for a host (or, on one host, a worker) that keeps the others waiting."""
    by_host = defaultdict(list)
    for task in workers.values():
        by_host[task.host].append(task)
    groups = by_host if len(by_host) > 1 else {name: [task] for name, task in workers.items()}
    paces = {name: pace for name, group in groups.items() if (pace := _seconds_per_example(group))}
    if len(paces) < 2:
        return []
    slowest = max(paces, key=paces.__getitem__)
    factor = paces.pop(slowest) / median(paces.values())
    others = _total_seconds(task for name in paces for task in groups[name])
    waited = others["waiting"] / others.total()
    if factor < _STRAGGLER_FACTOR or waited < 0.25:
        return []
    finding = (
        f"{slowest} is {factor:.1f} times slower than the others, "
        f"which spent {waited:.0%} of their time waiting"
    )
    remedies = []
    if groups is by_host and strategy.max_staleness is None:
        weight = f"{1 / factor:.2g}"
        remedies.append(f"--set data.partition=weighted, with weight: {weight} for {slowest}")
    remedies.append(strategy.traits.straggler_advice(len(groups[slowest])))
    return [finding, *(f"{'or' if n else 'try'} {remedy}" for n, remedy in enumerate(remedies))]


def _seconds_per_example(tasks: list[TaskState]) -> float:
    spent, examples = _total_seconds(tasks), sum(task.examples for task in tasks)
    return (spent["data"] + spent["compute"]) / examples if examples else 0
