"""Provides `dlctl.plan`. `Planner.run` lists the steps of a plan."""

from __future__ import annotations

import contextlib
import json
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from dlctl.agent.probe.hardware import cores
from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, DoesNotFitError, SpecError, StoppedError
from dlctl.hosts.fleet import Fleet, first_lease
from dlctl.hosts.gpu_claims import new_claimant
from dlctl.hosts.sync.manifest import copy_files
from dlctl.launch.data_export import open_data_export
from dlctl.launch.fine_tuning import Inspector
from dlctl.launch.launcher import Launcher
from dlctl.launch.run_inputs import RunInputs
from dlctl.planning.candidates import Candidate, CandidateFactory
from dlctl.planning.fitting import Fitter, shortfall
from dlctl.planning.hosts import PlanProvisioner
from dlctl.planning.layouts import HostOffer, Layout, candidate_layouts
from dlctl.planning.options import describe_option
from dlctl.planning.result import PlanOption, PlanResult
from dlctl.planning.timing import CandidateTimer, Timed
from dlctl.planning.trials import TrialRunner
from dlctl.records.result import error_summary
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.load.script import is_script
from dlctl.spec.load.spec_file import PathLike
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.roles import roles_of_jobs, run_hosts, worker_jobs
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.run.config import RunConfig

_MAX_TRACES_AT_ONCE = 4


class Planner:
    """Measures one run file on its hosts. The constructor makes the checks that need no host."""

    def __init__(
        self,
        run_file: PathLike,
        *,
        cluster: PathLike | ClusterConfig | None = None,
        hosts: str | Sequence[str] | None = None,
        overrides: Iterable[str] = (),
        env: Iterable[str] = (),
    ) -> None:
        if is_script(run_file, False):
            hint = "a script has its own training loop, which dlctl cannot vary"
            raise SpecError(f"{run_file} is a script, and `dlctl plan` takes a run file", hint)
        self._run_file, self._overrides, self._env = run_file, list(overrides), list(env)
        file = load_run_file(
            run_file, cluster=cluster, hosts=hosts, overrides=self._overrides, env=self._env
        )
        if file.config.cluster.takes_any_nodes:
            problem = "the cluster has `slurm` settings, and no hosts to measure on"
            raise SpecError(problem, "name hosts with --hosts")
        environment = file.config.environment.model_copy(update={"keep_warm": None})
        file = replace(file, config=file.config.model_copy(update={"environment": environment}))
        self._launcher = Launcher(
            file, run_dir=None, memory_check=True, require_fit=False, knows_workers=False
        )
        self._config = cast(RunConfig, self._launcher.config)
        self._candidates: list[Candidate] = []

    def run(
        self, connector: Connector, on_phase: Callable[[str], None] = lambda phase: None
    ) -> PlanResult:
        """Return the options, or raise a DoesNotFitError whose `result` has the nearest ones."""
        self._on_phase = on_phase
        with (
            Interrupts() as self._interrupts,
            contextlib.ExitStack() as self._cleanup,
            self._launcher.file.locating_errors(),
        ):
            self._provision(connector)
            self._ship_data()
            links = self._measure_links()
            timed = self._time_candidates(links)
        options = [describe_option(*each, self._config, self._global_batch) for each in timed]
        options.sort(key=lambda option: -(option.examples_per_second or 0))
        result = self._result([*options, *self._unfit_options()])
        result.links = [
            {"from": source, "to": target, "bytes_per_second": round(speed)}
            for (source, target), speed in links.items()
        ]
        return result

    def _provision(self, connector: Connector) -> None:
        config, launcher, cleanup = self._config, self._launcher, self._cleanup
        project, requirements = launcher.file.project, launcher.requirements
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dlctl-plan-")))
        copy_files(project, launcher.project_files, folder / "code")
        export = open_data_export(config, project, requirements, cleanup)
        self._inputs = RunInputs(folder / "code", folder / "outputs", export, None, config)
        inspector = Inspector(config, project, requirements, cleanup) if config.pretrained else None

        def inspect() -> None:
            if inspector:
                self._config = inspector.run().apply_to(config)

        lease = first_lease()
        lease["reconnect"], lease["claimant"] = 1, new_claimant("run", f"plan of {config.name}")
        workers = _workers_on(config)
        settings = {name: each for name, each in run_hosts(config).items() if name in workers}
        self._fleet = Fleet(settings, requirements, connector, self._interrupts, lease=lease)
        self._fleet.safe_to_delete = set(settings)
        cleanup.callback(self._fleet.close)
        self._hosts = PlanProvisioner(
            self._fleet, config, self._inputs, run_in_thread(inspect), self._fit, self._on_phase
        )
        if "evaluator" in roles_of_jobs(config):
            self._hosts.warnings.append("the options have no evaluator job, so workers evaluate")
        self._hosts.provision()

    def _fit(self) -> None:
        """Find the candidates that fit, for each layout of workers on the hosts."""
        hosts, gpus = {host.name: host for host in self._hosts.hosts}, self._hosts.gpus
        resources = {name: host.resources for name, host in hosts.items()}
        unknown = {name: Resources(machine=name) for name in run_hosts(self._config)}
        listed = _workers_on(expand_tasks(self._config, unknown | resources))
        training = self._config.training
        if isinstance(training.nproc_per_node, str):  # A missing host's count is not known.
            listed = Counter({name: listed[name] for name in hosts})
        self._global_batch = listed.total() * training.batch_size * training.accumulate
        offers = [
            HostOffer(
                name,
                [host.gpu_report.gpus[gpu].name or "" for gpu in gpus.get(name, ())],
                sum(host.gpu_report.gpus[gpu].total_bytes or 0 for gpu in gpus.get(name, ())),
                resources[name].cores or 1,
                listed[name],
            )
            for name, host in hosts.items()
        ]
        layouts = candidate_layouts(
            offers, self._global_batch, several_hosts=self._hosts.can_reach_each_other
        )
        factory = CandidateFactory(
            self._run_file, self._overrides, self._env, self._config, resources, gpus
        )
        self._fitter = self._cleanup.enter_context(contextlib.closing(Fitter(factory, hosts)))

        def search(layout: Layout) -> list[Candidate]:
            examples = round(self._global_batch / sum(layout.values()))
            return self._fitter.search(layout, examples)

        at_once = min(cores() + 1, _MAX_TRACES_AT_ONCE)
        for start in range(0, len(layouts), at_once):
            searches: list[Future[list[Candidate]]]
            searches = [run_in_thread(search, each) for each in layouts[start : start + at_once]]
            self._candidates += [c for each in searches for c in self._interrupts.result_of(each)]
        if not any(candidate.fits for candidate in self._candidates):
            raise self._nothing_fits()

    def _measure_links(self) -> dict[tuple[str, str], float]:
        self._on_phase("measuring the links")
        return self._hosts.measure_links()

    def _ship_data(self) -> None:
        if self._config.data.delivery == "export":
            self._on_phase("exporting and shipping data")
            # The widest candidate comes first, as it decides how many shards are written.
            widest_first = sorted(self._candidates, key=lambda each: -len(each.placement.workers))
            placements = {
                host: each.placement for each in widest_first[::-1] for host in each.layout
            }
            for name in dict.fromkeys(host for each in widest_first for host in each.layout):
                host = self._fleet.hosts[name]
                self._fleet.result_of(run_in_thread(self._inputs.ship_data, host, placements[name]))

    def _time_candidates(self, links: Mapping[tuple[str, str], float]) -> list[Timed]:
        """Time the candidates that fit. One that fails becomes a warning, unless all do."""
        trials = TrialRunner(self._fleet, self._hosts.addresses, self._interrupts)
        timer = CandidateTimer(trials, self._fitter, links)
        fitting = [candidate for candidate in self._candidates if candidate.fits]
        timed: list[Timed] = []
        errors = []
        for number, candidate in enumerate(fitting, 1):
            where = ",".join(candidate.hosts)
            self._on_phase(f"timing steps on {where} ({number} of {len(fitting)})")
            try:
                timed += timer.time(candidate)
            except (StoppedError, SpecError):
                raise
            except DlctlError as error:
                errors.append(error)
                self._hosts.warnings.append(f"the trial on {where} failed: {error.message}")
        if not timed:
            raise errors[0]
        return timed

    def _unfit_options(self) -> list[PlanOption]:
        unfit = sorted((each for each in self._candidates if not each.fits), key=shortfall)
        return [describe_option(c, None, None, self._config, self._global_batch) for c in unfit]

    def _nothing_fits(self) -> DoesNotFitError:
        options, nearest = self._unfit_options(), min(self._candidates, key=shortfall)
        assert nearest.report
        cause = nearest.report.does_not_fit_error()
        error = DoesNotFitError(
            f"nothing fits; in the nearest option, {cause.message}",
            f"that option is: {self._command(options[0])}",
            "add hosts or GPUs, or use a smaller model, `lora`, or shorter examples",
        )
        error.result = self._result(options)
        error.result.error = error_summary(error)
        return error

    def _result(self, options: list[PlanOption]) -> PlanResult:
        warnings = [*self._hosts.warnings, *self._fitter.warnings]
        return PlanResult(
            options,
            self._command(options[0]) if options[0].fits else None,
            left_out=self._hosts.left_out,
            warnings=list(dict.fromkeys(warnings)),
        )

    def _command(self, option: PlanOption) -> str:
        path = str(self._run_file)
        words = ["dlctl", "train", f"./{path}" if path.startswith("-") else path]
        words += [word for each in self._env for word in ("--env", each)]
        return f"{shlex.join(words)} {option.flags}"


def _workers_on(config: RunConfig) -> Counter[str]:
    cluster = config.cluster
    return Counter(address.host for address in cluster.tasks(*worker_jobs(cluster)).values())


def plan(
    run_file: PathLike,
    *,
    cluster: PathLike | ClusterConfig | None = None,
    hosts: str | Sequence[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    env: Iterable[str] = (),
    accept_new_host_keys: bool = False,
) -> PlanResult:
    """Measure the ways to run, as `dlctl plan` does, and return them with the fastest first.

    An option's `hosts` and `overrides` can be passed to `dlctl.train` as they are.
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    planner = Planner(run_file, cluster=cluster, hosts=hosts, overrides=overrides, env=env)
    return planner.run(Connector(accept_new_keys=accept_new_host_keys))
