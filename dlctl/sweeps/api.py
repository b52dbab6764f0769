"""Provides `dlctl.sweep`. `Sweep.run` lists a sweep's steps."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dlctl.agent.probe.hardware import cores
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, RequirementError, SpecError, StoppedError, TrainingError
from dlctl.hosts.host import Host
from dlctl.hosts.sync.manifest import FileManifest, dlctl_manifest
from dlctl.launch.detached.spawn import start_daemon
from dlctl.launch.gpu_queue.pool import GpuPool
from dlctl.launch.gpu_queue.request import GpuRequest
from dlctl.launch.launcher import Launcher, Plan
from dlctl.launch.slurm.allocation import current_job_id
from dlctl.launch.start import make_launcher
from dlctl.memory.estimate_cache import memory_settings
from dlctl.protocol.paths import CODE
from dlctl.records import listing, sweep_lock
from dlctl.records.event_log import read_state
from dlctl.records.folder import is_run_folder
from dlctl.records.result import RunResult
from dlctl.records.state import RunState
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.script import script_flag_overrides
from dlctl.spec.load.spec_file import AnyFile, PathLike
from dlctl.spec.placement.roles import run_hosts
from dlctl.spec.run.config import RunConfig
from dlctl.sweeps import grid, scheduler, slots
from dlctl.sweeps.on_slurm import run_on_slurm
from dlctl.sweeps.result import SweepResult
from dlctl.sweeps.scheduler import Schedule, Scheduler, has_finished
from dlctl.sweeps.variants import (
    Variant,
    code_digest,
    load_files,
    name_variants,
    naming_variant,
    warm_between_variants,
)

Result = TypeVar("Result")
States = list[RunState | None]
"""Each variant's state, or None for one that has not started."""

_MAX_TRACES_AT_ONCE = 4
_START_SECONDS = 30


class Sweep:
    """A sweep whose variants have all been validated. `options` are those of `Launcher`."""

    def __init__(
        self,
        run_file: PathLike,
        vary: grid.Vary,
        changes: Mapping[str, Any],
        options: Mapping[str, Any],
        *,
        metric: str | None,
        mode: str | None,
        request: GpuRequest | None,
        hosts_per_run: int | None,
        run_dir: Path | None,
    ) -> None:
        self._metric, self._mode = metric, listing.parse_mode(mode)
        self._request, self._hosts_per_run = request, hosts_per_run
        self._options, self._is_on_slurm = dict(options), changes["slurm"]
        self._parent = run_dir or Path("runs")
        self._check_flags()
        combinations = grid.combinations(vary)
        files = load_files(run_file, combinations, **changes)
        if not self._is_on_slurm:
            files = [warm_between_variants(file) for file in files]
        first = self._launcher(files[0])
        self._launch_options, config = first.options, files[0].config
        shape = slots.shape_of(config, request, hosts_per_run)
        self.tag, self.variants = name_variants(
            files, combinations, code_digest(first), shape, self._parent, changes["flags"]
        )
        if (goal := config.best if isinstance(config, RunConfig) else None) and not metric:
            self._metric = f"best.{goal.metric}"
        if goal and (self._metric or "").removeprefix("best.") == goal.metric:
            self._mode = self._mode or goal.mode
        self.warnings: list[str] = []
        self.finished_before = 0

    @property
    def stop_argument(self) -> str | None:
        """This is what `dlctl stop` takes to stop the sweep. On Slurm, it stops only runs."""
        if self._is_on_slurm:
            return None
        return self.tag if self._parent == Path("runs") else os.path.join(self._parent, self.tag)

    def plan(self) -> SweepResult:
        """Check every variant without connecting to a host."""
        config = self.variants[0].file.config
        clusters = [config.cluster]
        if not (self._is_on_slurm or (self._request and self._request.gpus)):
            clusters = slots.host_groups(config, self._hosts_per_run, list(run_hosts(config)))
        cluster = next(iter(clusters), config.cluster)

        def plan_of(variant: Variant) -> Plan:
            launcher = self._launcher(variant.file)
            return (
                launcher if cluster is config.cluster else launcher.with_cluster(cluster)
            ).plan()

        plans = _for_each_variant(self.variants, plan_of)
        return self._result_of([plan.result() for plan in plans])

    def run(
        self,
        connector: Connector,
        on_phase: Callable[[str], None] = lambda phase: None,
        on_update: Callable[[States], None] = lambda states: None,
        detach: bool = False,
    ) -> SweepResult:
        """Check the variants, put each in its folder, and train those that have not finished."""
        states: States = [None] * len(self.variants)

        def update(latest: States) -> None:
            states[:] = latest
            on_update(states)

        stop = None
        if self._is_on_slurm:
            on_phase("checking the variants")
            self.plan()
            stop = run_on_slurm(self.variants, self._launch_options, connector, update, detach)
        elif (schedule := self._prepare(connector, on_phase, detach)) and detach:
            given = {"schedule": schedule, "login": connector.login_options()}
            log = self._parent / f"{self.tag}.log"
            (lock := Path(schedule["lock"])).touch()
            os.close(start_daemon(scheduler.__name__, self._parent, given, log))
            sweep_lock.wait_until_held(lock, _START_SECONDS)
        else:
            stop = Scheduler(schedule, connector).run(update)
        result = self.result(states)
        try:
            _raise_unless_complete(result, stop, detach)
        except DlctlError as error:
            error.result = result
            raise
        return result

    def result(self, states: States) -> SweepResult:
        pairs = zip(self.variants, states, strict=True)
        return self._result_of(
            [state.result() if state else RunResult("waiting", v.folder.path) for v, state in pairs]
        )

    def _result_of(self, runs: list[RunResult]) -> SweepResult:
        overrides = [variant.overrides for variant in self.variants]
        return SweepResult.of(runs, overrides, self.tag, self._metric, self._mode)

    def _check_flags(self) -> None:
        count = self._hosts_per_run
        if count is not None and count < 1:
            raise SpecError(f"--hosts-per-run {count}: not a number of hosts", "give 1 or more")
        if count and (self._is_on_slurm or (self._request and self._request.gpus)):
            other = "--slurm" if self._is_on_slurm else "--gpus"
            raise SpecError(
                f"--hosts-per-run and {other} both choose the hosts", "keep one of them"
            )
        if self._is_on_slurm and current_job_id():
            hint = "run it outside the job, and it submits a job for each variant"
            raise SpecError("a sweep cannot run inside a Slurm job", hint)

    def _launcher(self, file: AnyFile, run_dir: Path | None = None) -> Launcher:
        gpus, wait = self._request or (None, 0)
        return make_launcher(
            file,
            None,
            slurm=self._is_on_slurm,
            detach=False,
            run_dir=run_dir,
            gpus=gpus,
            wait=wait or None,
            **self._options,
        )

    def _prepare(
        self, connector: Connector, on_phase: Callable[[str], None], detach: bool
    ) -> Schedule:
        schedule: Schedule = {
            "runs": {str(variant.folder.path): 0 for variant in self.variants},
            "slots": [],
            "options": self._launch_options,
            "lock": os.path.abspath(self._parent / f".{self.tag}.{secrets.token_hex(4)}"),
        }
        is_new = {
            id(v): not is_run_folder(v.folder.path) or v.folder.never_started for v in self.variants
        }
        todo = [v for v in self.variants if is_new[id(v)] or not has_finished(read_state(v.folder))]
        self.finished_before = len(self.variants) - len(todo)
        if not todo:
            return schedule
        launchers = {
            id(v): self._launcher(v.file, v.folder.path if is_new[id(v)] else None) for v in todo
        }
        first = launchers[id(todo[0])]
        on_phase("connecting")
        with contextlib.closing(GpuPool(first.config, first.requirements, connector)) as pool:
            pool.probe()
            with first.file.locating_errors():
                schedule["slots"], clusters = slots.find_slots(
                    pool, self._request, self._hosts_per_run
                )
            self.warnings += [f"left out: {error.message}" for error in pool.errors]
            on_phase("checking the variants")
            shipping = run_in_thread(_ship_code, pool, first, connector)
            sizes = _for_each_variant(todo, lambda v: self._check(launchers[id(v)], pool, clusters))
            shipping.result()
        for variant, required_bytes in zip(todo, sizes, strict=True):
            schedule["runs"][str(variant.folder.path)] = required_bytes
            if is_new[id(variant)]:
                with launchers[id(variant)].staged():
                    pass
        return schedule

    def _check(self, launcher: Launcher, pool: GpuPool, clusters: list[ClusterConfig]) -> int:
        """Refuse a variant that does not fit in some slot. Return what it needs on a GPU."""
        required_bytes, count = 0, self._request.gpus if self._request else None
        for cluster in clusters:
            there = launcher.with_cluster(cluster)
            with there.file.locating_errors():
                placement = pool.place_if_idle(there.config, pool.largest(count) if count else None)
            required_bytes = max(required_bytes, there.plan(placement=placement).required_gpu_bytes)
        return required_bytes


def _ship_code(pool: GpuPool, launcher: Launcher, connector: Connector) -> None:
    """Fill the hosts' caches, so that variants that start together do not each send the code."""
    project = FileManifest(launcher.file.project, launcher.project_files)

    def ship(host: Host) -> None:
        connector.check_unattended(host.name, host.settings)
        dlctl_manifest().ship_to_cache(host.client)
        project.ship(host.client, CODE)

    pool.fleet.for_each(ship, [pool.fleet.hosts[name] for name in pool.gpus])


def _for_each_variant(
    variants: Sequence[Variant], check: Callable[[Variant], Result]
) -> list[Result]:
    """Check the variants side by side. Those that need the same trace take turns, and share it."""
    groups: dict[str, list[Variant]] = defaultdict(list)
    for variant in variants:
        config = variant.file.config
        key = memory_settings(config) if isinstance(config, RunConfig) else str(id(variant))
        groups[key].append(variant)
    results: dict[int, Result] = {}

    def check_group(group: list[Variant]) -> None:
        for variant in group:
            try:
                results[id(variant)] = check(variant)
            except DlctlError as error:
                raise naming_variant(error, variant.combination) from None

    pending = list(groups.values())
    at_once = min(cores(), _MAX_TRACES_AT_ONCE)
    for start in range(0, len(pending), at_once):
        for future in [
            run_in_thread(check_group, each) for each in pending[start : start + at_once]
        ]:
            future.result()
    return [results[id(variant)] for variant in variants]


def _raise_unless_complete(result: SweepResult, stop: StoppedError | None, detach: bool) -> None:
    if stop:
        stop.hints = ["the same command goes on with the sweep"]
        raise stop
    if detach:
        return
    if not any(run.status == "succeeded" for run in result.runs):
        cause = next((run.error["message"] for run in result.runs if run.error), None)
        raise TrainingError("no variant has succeeded", *(cause or "").splitlines()[:1])
    errors = [run.error for run in result.runs if run.status == "succeeded"]
    if all(errors) and errors[0]:
        raise RequirementError("no variant has met --require", errors[0]["message"] or "")
    if result.metric:
        try:
            listing.check_reported("--metric", result.metric, result.runs)
        except SpecError as error:
            error.hints.append("with another --metric, the same command trains nothing again")
            raise


def sweep(
    run_file: PathLike,
    vary: grid.Vary,
    *,
    metric: str | None = None,
    mode: str | None = None,
    hosts_per_run: int | None = None,
    cluster: PathLike | ClusterConfig | None = None,
    hosts: str | Sequence[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    env: Iterable[str] = (),
    run_dir: PathLike | None = None,
    dry_run: bool = False,
    memory_check: bool = True,
    require_fit: bool = False,
    require: Iterable[str] = (),
    detach: bool = False,
    slurm: bool = False,
    accept_new_host_keys: bool = False,
    module: bool = False,
    no_python: bool = False,
    budget: int | str | None = None,
    args: Sequence[object] = (),
    nproc_per_node: int | str | None = None,
    max_restarts: int | None = None,
    outputs: Sequence[PathLike] = (),
    gpus: int | None = None,
    wait: float | str | None = None,
    keep_warm: float | str | None = None,
) -> SweepResult:
    """Train every combination, as `dlctl sweep` does. `vary` maps each key to its values.

    The other keywords are those of `dlctl.train`. If the sweep is stopped or no variant succeeds,
    this raises a DlctlError, whose `result` is the `SweepResult` so far.
    """
    changes = {
        "cluster": cluster,
        "hosts": hosts,
        "overrides": overrides if isinstance(overrides, Mapping) else list(overrides),
        "env": list(env),
        "slurm": slurm,
        "module": module,
        "no_python": no_python,
        "flags": script_flag_overrides(nproc_per_node, max_restarts, outputs, args, keep_warm),
    }
    options = {"memory_check": memory_check, "require_fit": require_fit, "budget": budget}
    planned = Sweep(
        run_file,
        vary,
        changes,
        options | {"require": [require] if isinstance(require, str) else list(require)},
        metric=metric,
        mode=mode,
        request=GpuRequest.parse(gpus, wait),
        hosts_per_run=hosts_per_run,
        run_dir=None if run_dir is None else Path(run_dir),
    )
    if dry_run:
        return planned.plan()
    return planned.run(Connector(accept_new_keys=accept_new_host_keys), detach=detach)
