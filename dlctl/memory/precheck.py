"""This module refuses a run that does not fit in memory, before any of its tasks starts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dlctl.errors import DlctlError, DoesNotFitError, SettingError
from dlctl.memory.accounting import task_budgets
from dlctl.memory.client import EstimatorClient
from dlctl.memory.messages import Estimate, EstimateRequest, StepMode
from dlctl.memory.report import NO_BUDGET_HINT, MemoryReport
from dlctl.memory.torch_version_check import (
    depends_on_release,
    other_release_warning,
    pin_warnings,
    same_release,
)
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig

RemoteCall = Callable[[str, Mapping[str, object]], object]
"""Calls the named function of dlctl on the first host, inside the project, with JSON in and out."""
_REMOTE_ENTRY = "dlctl.memory.analysis.estimator:estimate_on_host"

logger = logging.getLogger(__name__)


@dataclass
class MemoryCheckResult:
    """The outcome of a memory check that did not refuse the run."""

    report: MemoryReport | None
    """None if the model could be traced neither here nor on a host."""
    warnings: list[str]
    config: AnyConfig
    """The run's settings, with `example` and the `auto` of `cache` and `sharding` resolved."""

    def resolve_sharding(self, placement: Placement) -> None:
        """Resolve `sharding.over: auto` if there is no report, to the choice that needs least."""
        config = self.config
        if isinstance(config, RunConfig) and config.sharding.over == "auto":
            in_rounds = config.strategy.traits.syncs_in_rounds
            scope = config.sharding.scopes(placement.worker_hosts, in_rounds)[-1]
            self.config = config.with_sharding(scope)
            reason = "there is no memory report to choose from"
            self.warnings.append(f"sharding.over is auto, but {reason}, so it is taken as {scope}")


class MemoryCheck:
    """The check that a run fits in the memory of its hosts.

    Create it early, so that the tracing process imports torch while the hosts connect.
    """

    def __init__(
        self,
        run: RunFile,
        *,
        require_fit: bool,
        mode: StepMode = "training",
        budget: int | None = None,
    ) -> None:
        self._run, self._config, self._mode = run, run.config, mode
        self._require_fit, self._budget = require_fit, budget
        self._client = EstimatorClient(run, mode)
        self._release_warnings: list[str] = []

    def check_arguments(self) -> None:
        """Raise a SettingError if a factory has a wrong argument. This needs no host."""
        self._client.check_arguments()

    def run(
        self, placement: Placement, on_host: RemoteCall | None = None, host_torch: str | None = None
    ) -> MemoryCheckResult:
        """Trace the run, and raise a DoesNotFitError if it does not fit. This call blocks.

        `on_host` lets the trace run on the first host, and `host_torch` is that host's torch
        version.
        """
        try:
            estimate = self.estimate(placement, on_host, host_torch)
        except SettingError:
            raise
        except DlctlError as error:
            return without_estimate(error, self._config, self._require_fit)
        report = MemoryReport(estimate, task_budgets(placement, self._config, self._budget))
        require_fitting(report, self._require_fit, self._release_warnings)
        config = with_estimate(self._config, estimate)
        return MemoryCheckResult(report, [*report.warnings, *self._release_warnings], config)

    def estimate(
        self,
        placement: Placement,
        on_host: RemoteCall | None,
        host_torch: str | None,
        *,
        find_remedies: bool = True,
    ) -> Estimate:
        """Trace the run as `run` does, and return the estimate whether or not it fits."""
        request = EstimateRequest(
            config=self._config.to_yaml(),
            mode=self._mode,
            device=placement.device_type,
            threads=placement.tasks[0].threads,
            budgets=task_budgets(placement, self._config, self._budget),
            find_remedies=find_remedies,
        )
        try:
            return self._estimate(request, on_host, host_torch)
        finally:
            self.close()

    def close(self) -> None:
        self._client.close()

    def _estimate(
        self, request: EstimateRequest, on_host: RemoteCall | None, host_torch: str | None
    ) -> Estimate:
        """Trace here, and on the host if that fails or its torch could change the verdict."""
        try:
            estimate = self._client.estimate(request)
        except DlctlError as error:
            if on_host is None or self._client.closed or isinstance(error, SettingError):
                raise
            return _trace_on_host(request, on_host, f"here {error.message}")
        report = MemoryReport(estimate, request.budgets)
        if on_host is None or host_torch is None:
            self._release_warnings = pin_warnings(report, self._run)
            return estimate
        may_differ = not same_release(estimate.torch_version, host_torch)
        may_differ &= depends_on_release(report)
        if not may_differ and not estimate.lacks_eval_data:
            return estimate
        self.close()  # the tracing process may hold memory that the host's trace needs
        try:
            reason = f"this machine has torch {estimate.torch_version}"
            if estimate.lacks_eval_data:
                reason = "data.eval cannot be built here"
            return _trace_on_host(request, on_host, reason)
        except DlctlError as error:
            if _ends_the_run(error):
                raise
            if may_differ:
                warning = other_release_warning(report, f"torch {host_torch}")
                host = request.budgets[0].host
                self._release_warnings = [f"{warning}; on {host}, {error.message}"]
            return estimate


def with_estimate(config: RunConfig, estimate: Estimate) -> RunConfig:
    """Return the settings with `example`, and the `auto` of `cache` and `sharding`, filled in."""
    cache = estimate.plan.cache if estimate.plan else config.cache
    config = config.model_copy(update={"example": estimate.example, "cache": cache})
    return config.with_sharding(estimate.sharding.over) if estimate.sharding else config


def require_fitting(report: MemoryReport, needs_budgets: bool, hints: list[str]) -> None:
    """Raise if a task does not fit or, with `needs_budgets`, if a host's memory is unknown."""
    if report.fits is False:
        does_not_fit = report.does_not_fit_error()
        does_not_fit.hints += hints
        raise does_not_fit
    if needs_budgets and report.hosts_without_budget:
        hosts = ", ".join(report.hosts_without_budget)
        raise DoesNotFitError(f"--require-fit: no memory budget for {hosts}", NO_BUDGET_HINT)


def without_estimate(error: DlctlError, config: AnyConfig, require_fit: bool) -> MemoryCheckResult:
    """Turn a failed trace into a warning, unless the run must be known to fit."""
    if _ends_the_run(error):
        raise error
    if require_fit:
        raise DoesNotFitError(
            f"--require-fit: memory could not be checked: {error.message}",
            *error.hints,
            traceback=error.traceback,
        )
    return MemoryCheckResult(None, [f"memory was not checked: {error.message}"], config)


def _trace_on_host(request: EstimateRequest, on_host: RemoteCall, reason: str) -> Estimate:
    logger.info("tracing the model on %s, because %s", request.budgets[0].host, reason)
    estimate = Estimate.model_validate(on_host(_REMOTE_ENTRY, request.model_dump(mode="json")))
    estimate.assumptions.append(f"traced on {request.budgets[0].host}, because {reason}")
    return estimate


def _ends_the_run(error: DlctlError) -> bool:
    """Return whether the error is more than a failed trace, such as a lost host or a signal."""
    return error.exit_code not in (DlctlError.exit_code, DoesNotFitError.exit_code)
