"""What held a run back, by where its workers' time went, and the setting to try."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import TYPE_CHECKING, Any

from dlctl.spec.run.script import ScriptConfig

if TYPE_CHECKING:
    from dlctl.records.state import TaskState
    from dlctl.spec.placement.roles import AnyConfig

_KINDS = ("data", "compute", "communication", "waiting")
_LEAST_SECONDS = 1.0
_SLOW_FACTOR = 1.5


def recorded_settings(config: AnyConfig) -> dict[str, Any]:
    """Those that advice and the summary depend on, for the run's first event."""
    if isinstance(config, ScriptConfig):
        return {"script": config.script.title}
    sections = {"data": {"loaders", "storage"}, "training": {"epochs", "steps"}}
    return config.model_dump(include={"strategy": True, **sections})


def find_bottleneck(tasks: Mapping[str, TaskState], settings: Mapping[str, Any]) -> list[str]:
    """The finding, then its remedies; nothing if the time went into computing."""
    workers = {name: task for name, task in tasks.items() if task.role == "worker"}
    spent = _spent(workers.values())
    if not (workers and settings) or spent.total() < _LEAST_SECONDS * len(workers):
        return []
    share = {kind: spent[kind] / spent.total() for kind in _KINDS}
    if slow := _slow_one(workers, settings):
        return slow
    if (between := share["communication"] + share["waiting"]) > 0.5:
        finding = f"{between:.0%} of the workers' time went into communication and waiting"
        on_one_host = len({task.host for task in workers.values()}) == 1
        return [finding, _less_communication(settings["strategy"], on_one_host)]
    if share["data"] > 0.4:
        finding = f"{share['data']:.0%} of the workers' time went into waiting for data"
        loaders = max(2, 2 * settings["data"]["loaders"])
        kept = (
            ", or for examples that are not random, --set data.storage=memory"
            if settings["data"]["storage"] == "none"
            else ""
        )
        return [finding, f"try --set data.loaders={loaders}{kept}"]
    return []


def _spent(tasks: Iterable[TaskState]) -> Counter[str]:
    spent: Counter[str] = Counter()
    for task in tasks:
        spent.update({kind: task.seconds.get(kind, 0) for kind in _KINDS})
    return spent


def _slow_one(workers: Mapping[str, TaskState], settings: Mapping[str, Any]) -> list[str]:
    by_host = defaultdict(list)
    for task in workers.values():
        by_host[task.host].append(task)
    groups = by_host if len(by_host) > 1 else {name: [task] for name, task in workers.items()}
    paces = {name: pace for name, group in groups.items() if (pace := _seconds_each(group))}
    if len(paces) < 2:
        return []
    slowest = max(paces, key=paces.__getitem__)
    factor = paces.pop(slowest) / median(paces.values())
    others = _spent(task for name in paces for task in groups[name])
    waited = others["waiting"] / others.total()
    if factor < _SLOW_FACTOR or waited < 0.25:
        return []
    finding = (
        f"{slowest} is {factor:.1f} times slower than the others, "
        f"which spent {waited:.0%} of their time waiting"
    )
    strategy, remedies = settings["strategy"], []
    if groups is by_host and strategy.get("max_staleness") is None:
        weight = f"{1 / factor:.2g}"
        remedies.append(f"--set data.partition=weighted, with weight: {weight} for {slowest}")
    if "mode" not in strategy:
        remedies.append("--set 'strategy={kind: parameter-server}', with a ps job")
    elif strategy["mode"] == "sync":
        remedies.append(f"--set strategy.backup_workers={len(groups[slowest])}")
    elif strategy["max_staleness"] is not None:
        remedies.append("--set strategy.max_staleness=null")
    else:
        remedies.append("--set data.repartition=always, with a map-style data set")
    return [finding, *(f"{'or' if n else 'try'} {remedy}" for n, remedy in enumerate(remedies))]


def _seconds_each(tasks: list[TaskState]) -> float:
    spent, examples = _spent(tasks), sum(task.examples for task in tasks)
    return (spent["data"] + spent["compute"]) / examples if examples else 0


def _less_communication(strategy: Mapping[str, Any], on_one_host: bool) -> str:
    if strategy["kind"] == "all-reduce" and on_one_host:  # there is no slow link to spare
        return "try a higher training.batch_size or training.accumulate, or fewer workers"
    if strategy["kind"] == "all-reduce":
        return "try --set strategy.kind=parameter-averaging --set strategy.averaging_frequency=32"
    halve = "" if strategy["compression"] == "bf16" else " or --set strategy.compression=bf16"
    if strategy["kind"] == "parameter-averaging":
        return (
            f"try --set strategy.averaging_frequency={4 * strategy['averaging_frequency']}{halve}"
        )
    return f"try a higher training.accumulate, more ps tasks{halve}"
