"""Traces a script in a temporary copy of its project, and checks that it fits in memory."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Collection
from pathlib import Path

from dlctl.errors import DlctlError, SpecError
from dlctl.hosts.sync.manifest import copy_files
from dlctl.memory.accounting import task_budgets
from dlctl.memory.messages import EstimateReply, ScriptRequest
from dlctl.memory.precheck import MemoryCheckResult, RemoteCall, require_fitting, without_estimate
from dlctl.memory.process import TracingProcess, tracing_environment
from dlctl.memory.report import MemoryReport
from dlctl.memory.torch_version_check import depends_on_release, other_release_warning, same_release
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.script import ScriptConfig


class ScriptMemoryCheck:
    """The counterpart of `MemoryCheck` for a script. `files` are those that hosts would get."""

    def __init__(
        self,
        config: ScriptConfig,
        project: Path,
        files: Collection[str],
        *,
        require_fit: bool = False,
        budget: int | None = None,
    ) -> None:
        if config.script.is_program:
            problem = f"{config.script.title} cannot be traced, as it is started with --no-python"
            raise SpecError(problem, "check the memory of the Python script that it starts")
        self._config, self._project, self._files = config, project, files
        self._require_fit, self._budget = require_fit, budget
        self._scratch = tempfile.TemporaryDirectory(prefix="dlctl-", ignore_cleanup_errors=True)
        self._copy = Path(self._scratch.name).resolve() / "project"
        environment = tracing_environment(config)
        self._process = TracingProcess("dlctl.memory.script.entry", project, environment)
        self._process.start()

    def report(self, placement: Placement) -> MemoryReport:
        """Trace the script as rank 0, and compare it with every worker's budget."""
        placement = dataclasses.replace(placement, tasks=placement.workers)
        request = ScriptRequest(
            script=self._config.script,
            folder=str(self._copy),
            device=placement.device_type,
            workers=len(placement.workers),
            workers_on_host=placement.worker_hosts.count(placement.worker_hosts[0]),
        )
        try:
            copy_files(self._project, self._files, self._copy)
            reply = self._process.send(request)
        except DlctlError as error:
            error.message = error.message.replace(
                "traces the model", f"traces {request.script.title}"
            )
            raise
        finally:
            self.close()
        assert isinstance(reply, EstimateReply)
        return MemoryReport(reply.estimate, task_budgets(placement, self._config, self._budget))

    def run(
        self, placement: Placement, on_host: RemoteCall | None = None, host_torch: str | None = None
    ) -> MemoryCheckResult:
        """Raise a DoesNotFitError if the script does not fit. It is always traced here."""
        try:
            report = self.report(placement)
        except DlctlError as error:
            return without_estimate(error, self._config, self._require_fit)
        warnings = []
        may_differ = host_torch and not same_release(report.torch_version, host_torch)
        if may_differ and depends_on_release(report):
            warnings.append(other_release_warning(report, f"torch {host_torch}"))
        require_fitting(report, self._require_fit, warnings)
        return MemoryCheckResult(report, [*report.warnings, *warnings], self._config)

    def close(self) -> None:
        self._process.close()
        self._scratch.cleanup()
