"""This module implements `dlctl.memory_report` and `dlctl memory-report`. It contacts no host."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlctl.errors import DlctlError, SpecError, did_you_mean
from dlctl.hf.hub import pin_model
from dlctl.hf.packages import check_installed, packages_for
from dlctl.memory.accounting import parse_budget, task_budgets
from dlctl.memory.client import EstimatorClient
from dlctl.memory.messages import EstimateRequest, StepMode
from dlctl.memory.report import MemoryReport
from dlctl.memory.torch_version_check import pin_warnings
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.run_file import RunFile, load_run_file
from dlctl.spec.load.script import (
    ScriptFile,
    is_script,
    load_script,
    run_file_flag_overrides,
    script_flag_overrides,
)
from dlctl.spec.load.spec_file import PathLike
from dlctl.spec.placement.api import place_offline
from dlctl.spec.placement.tasks import Placement

_MAX_WORKERS = 4096


def memory_report(
    run_file: PathLike,
    *,
    batch_size: int | None = None,
    mode: StepMode = "training",
    device: str | None = None,
    budget: int | str | None = None,
    cluster: PathLike | ClusterConfig | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    verify: bool = False,
    workers: int | None = None,
    module: bool = False,
    args: Sequence[object] = (),
    nproc_per_node: int | str | None = None,
) -> MemoryReport:
    """Return the memory that a run would need.

    A run that does not fit raises no error: check the report's `fits`. `budget` is the memory of
    each task's device, as bytes or like "24GiB". `overrides` are the same as for `--set`. With
    `verify`, real steps run too, and their peak is `measured_peak_bytes`. `workers` replaces the
    cluster's workers with that many on one host, each like the first.

    `run_file` may also be a script, or with `module` a module, and `args` are its arguments.
    """
    _check_choice("mode", mode, ("training", "inference"))
    if device is not None:
        _check_choice("device", device, ("cpu", "cuda"))
    budget_bytes = parse_budget(budget)
    if workers is not None and not 1 <= workers <= _MAX_WORKERS:
        raise SpecError(f"--workers {workers}: not a count", f"give 1 to {_MAX_WORKERS:,}")
    if workers is not None and nproc_per_node is not None:
        raise SpecError("--workers and --nproc-per-node are both given", "drop one of them")
    if is_script(run_file, module):
        given_flags = {"--batch-size": batch_size, "--mode": mode != "training", "--verify": verify}
        for flag in (flag for flag, value in given_flags.items() if value):
            raise SpecError(f"{flag} is for a run file", "a script's own arguments go after --")
        script_flags = script_flag_overrides(workers or nproc_per_node, None, (), args)
        script = load_script(
            os.fspath(run_file), module, cluster=cluster, overrides=overrides, flags=script_flags
        )
        return _report_on_script(script, device, budget_bytes)
    flags = {"training.batch_size": batch_size, "training.device": device}
    given = {key: value for key, value in flags.items() if value is not None}
    if isinstance(overrides, Mapping):
        overrides = {**overrides, **given}
    else:
        overrides = [*overrides, *(f"{key}={value}" for key, value in given.items())]
    run_flags = run_file_flag_overrides(script_flag_overrides(nproc_per_node, None, (), args))
    run = load_run_file(run_file, cluster=cluster, overrides=overrides, flags=run_flags)
    run.check_forwarded_variables()
    try:
        if run.config.pretrained:
            check_installed(packages_for(run.config))
            run = dataclasses.replace(run, config=pin_model(run.config, run.project))
        placement = place_offline(run.config)
        if workers is not None:
            run, placement = _with_workers(run, placement, workers)
        if mode == "inference":
            placement = dataclasses.replace(placement, tasks=placement.workers)
        request = EstimateRequest(
            config=run.config.to_yaml(),
            mode=mode,
            device=placement.device_type,
            threads=placement.tasks[0].threads,
            budgets=task_budgets(placement, run.config, budget_bytes),
            find_max_batch=True,
            verify=verify,
        )
        client = EstimatorClient(run, mode)
        try:
            report = MemoryReport(client.estimate(request), request.budgets)
        finally:
            client.close()
    except DlctlError as error:
        raise run.locate(error) from None
    report.warnings[:0] = [*run.cluster_document.warnings, *placement.warnings]
    report.warnings += pin_warnings(report, run)
    return report


def _report_on_script(file: ScriptFile, device: str | None, budget: int | None) -> MemoryReport:
    # These are slow to import, and a run file's report does not need them.
    from dlctl.hosts.run_requirements import select_project_files
    from dlctl.launch.script_memory import ScriptMemoryCheck

    config = file.config
    file.check_forwarded_variables()
    with file.locating_errors():
        placement = place_offline(config)
        files = select_project_files(config, file.project).files
    device = device or ("cuda" if config.script.nproc_per_node == "gpu" else None)
    if device and device != placement.device_type:
        tasks = [
            dataclasses.replace(
                task, device=f"cuda:{task.local_rank}" if device == "cuda" else "cpu"
            )
            for task in placement.tasks
        ]
        hosts = {name: dataclasses.replace(h, gpus=None) for name, h in placement.hosts.items()}
        placement = dataclasses.replace(placement, tasks=tasks, hosts=hosts)
    report = ScriptMemoryCheck(config, file.project, files, budget=budget).report(placement)
    report.warnings[:0] = [*file.cluster_document.warnings, *placement.warnings]
    return report


def _with_workers(run: RunFile, placement: Placement, count: int) -> tuple[RunFile, Placement]:
    """Repeat the first worker. Its host need not really have that many GPUs."""
    first, on_gpus = placement.workers[0], placement.device_type != "cpu"
    workers = [
        dataclasses.replace(
            first,
            name=TaskName(first.name.job, rank),
            rank=rank,
            device=f"cuda:{rank}" if on_gpus else "cpu",
        )
        for rank in range(count)
    ]
    others = [task for task in placement.tasks if task.role != "worker"]
    training = run.config.training.model_copy(update={"nproc_per_node": count})
    run = dataclasses.replace(run, config=run.config.model_copy(update={"training": training}))
    return run, dataclasses.replace(placement, tasks=[*workers, *others])


def _check_choice(name: str, value: str, choices: tuple[str, str]) -> None:
    if value not in choices:
        hint = did_you_mean(value, choices) or f"use {' or '.join(choices)}"
        raise SpecError(f"--{name} {value}: not a choice", hint)
