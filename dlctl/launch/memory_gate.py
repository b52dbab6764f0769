"""Judges whether a run fits, before any of its tasks starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dlctl.errors import DlctlError, DoesNotFitError, SettingError
from dlctl.launch.memory_process import LocalEstimator
from dlctl.memory.demand import seats_of
from dlctl.memory.estimate import Estimate, Purpose, Question
from dlctl.memory.report import NO_BUDGET_HINT, MemoryReport
from dlctl.spec.placement import Placement
from dlctl.spec.roles import AnyConfig
from dlctl.spec.run_file import RunFile

OnHost = Callable[[str, dict[str, Any]], dict[str, Any]]
_ENTRY = "dlctl.memory.estimator:answer"


@dataclass
class Verdict:
    report: MemoryReport | None
    """None if the model could be traced nowhere."""
    warnings: list[str]
    config: AnyConfig
    """The run's, with its auto plan and its `example` resolved."""


class MemoryGate:
    """Made early, so that torch is imported while hosts connect."""

    def __init__(self, run: RunFile, *, require_fit: bool, mode: Purpose = "training") -> None:
        self._config, self._mode = run.config, mode
        self._require_fit = require_fit
        self._local = LocalEstimator(run, mode)

    def judge(self, placement: Placement, on_host: OnHost | None = None) -> Verdict:
        """Blocks. `on_host` calls a function of dlctl's on the first host, inside the project."""
        question = Question(
            config=self._config.to_yaml(),
            mode=self._mode,
            device=placement.device_type,
            threads=placement.tasks[0].threads,
            seats=seats_of(placement, self._config),
        )
        try:
            estimate = self._estimate(question, on_host)
        except SettingError:
            raise
        except DlctlError as error:
            return self._without_estimate(error)
        finally:
            self.close()
        report = MemoryReport(estimate, question.seats)
        if report.fits is False:
            raise report.refusal()
        if self._require_fit and report.unjudged_hosts:
            hosts = ", ".join(report.unjudged_hosts)
            raise DoesNotFitError(f"--require-fit: no memory budget for {hosts}", NO_BUDGET_HINT)
        cache = estimate.plan.cache if estimate.plan else self._config.cache
        config = self._config.model_copy(update={"example": estimate.example, "cache": cache})
        return Verdict(report, report.warnings, config)

    def close(self) -> None:
        self._local.close()

    def _estimate(self, question: Question, on_host: OnHost | None) -> Estimate:
        try:
            return self._local.estimate(question)
        except DlctlError as error:
            if on_host is None or self._local.closed or isinstance(error, SettingError):
                raise
            reason = error.message
        estimate = Estimate.model_validate(on_host(_ENTRY, question.model_dump(mode="json")))
        estimate.assumptions.append(f"traced on {question.seats[0].host}, because here {reason}")
        return estimate

    def _without_estimate(self, error: DlctlError) -> Verdict:
        if error.exit_code not in (DlctlError.exit_code, DoesNotFitError.exit_code):
            raise error  # a lost host, or a signal
        if self._require_fit:
            raise DoesNotFitError(
                f"--require-fit: memory could not be checked: {error.message}",
                *error.hints,
                traceback=error.traceback,
            )
        return Verdict(None, [f"memory was not checked: {error.message}"], self._config)
