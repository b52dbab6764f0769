"""This module gets a run file's estimate, from the cache or from the tracing process."""

from __future__ import annotations

import contextlib
import logging
from concurrent.futures import Future

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, SettingError
from dlctl.memory.estimate_cache import EstimateCache, is_for_same_tasks
from dlctl.memory.messages import (
    CheckRequest,
    Estimate,
    EstimateReply,
    EstimateRequest,
    StepMode,
)
from dlctl.memory.process import TracingProcess, tracing_environment, warm_tracer
from dlctl.spec.load.run_file import RunFile

logger = logging.getLogger(__name__)

_ENTRY = "dlctl.memory.analysis.entry"
# Only an edit calls for a new trace, and none is made between the variants of a sweep.
_SHORTEST_WARM_SECONDS = 10


class EstimatorClient:
    """The launcher's connection to a tracing process on this machine.

    Importing torch is slow, so the process starts at once unless the cache has an entry. With a
    warm parent it also traces while the hosts connect, for the hosts as the last run found them.
    """

    def __init__(self, run: RunFile, mode: StepMode, *, will_trace: bool = True) -> None:
        """Without `will_trace`, the process only checks arguments and runs no project file."""
        self._config, self._will_trace = run.config, will_trace
        self._is_checked = mode != "training"
        environment = tracing_environment(run.config)
        self._cache = EstimateCache(run, mode, environment)
        self._warm = warm = warm_tracer(run.config, environment)
        self._process = TracingProcess(_ENTRY, run.project, environment, warm)
        self._second_process = TracingProcess(_ENTRY, run.project, environment, warm)
        """A process makes only one estimate. This one is for when the early one does not hold."""
        self._early: tuple[EstimateRequest, Future[Estimate]] | None = None
        self._failure: DlctlError | None = None
        self._keep_warm()
        # A warm parent may still be importing, so its fork is left to the thread that waits.
        if not (will_trace and self._cache.has_entry) and not warm.is_running:
            self._process.start()

    def check_arguments(self, *, may_trace_early: bool = True) -> bool:
        """Raise a SettingError if a factory has a wrong argument.

        Returns False if the check could not be made.
        """
        # An estimate is cached only after the same settings and files have passed the check.
        if self._is_checked or (self._will_trace and self._cache.has_entry):
            return True
        self._is_checked = True
        config = self._config.to_yaml()
        try:
            self._process.send(CheckRequest(config=config, will_trace=self._will_trace))
        except SettingError:
            raise
        except DlctlError as error:
            self._failure = error  # the process has ended, which the memory check will report
            return False
        traces_early = may_trace_early and self._will_trace and self._warm.is_running
        if traces_early and (last := self._cache.last_request(config)):
            self._early = last, run_in_thread(self._trace, self._process, last)
        return True

    def estimate(self, request: EstimateRequest) -> Estimate:
        """Return the cached estimate, or else wait for the process to make one."""
        if cached := self._cache.find(request):
            logger.debug("using a cached memory estimate")
            return cached
        self.check_arguments(may_trace_early=False)
        if self._failure:
            raise self._failure
        if not self._early:
            return self._trace(self._process, request)
        if is_for_same_tasks(self._early[0], request):
            with contextlib.suppress(DlctlError):  # The true request gives the true error.
                self._early[1].result()
        self._process.close()
        return self._cache.find(request) or self._trace(self._second_process, request)

    @property
    def closed(self) -> bool:
        return self._second_process.closed

    def close(self) -> None:
        """Kill the process and its children. Any thread may call this."""
        self._keep_warm()
        self._second_process.close()
        self._process.close()

    def _trace(self, process: TracingProcess, request: EstimateRequest) -> Estimate:
        logger.debug("tracing for %d tasks on %s", len(request.budgets), request.device)
        reply = process.send(request)
        assert isinstance(reply, EstimateReply)
        self._cache.save(request, reply)
        return reply.estimate

    def _keep_warm(self) -> None:
        seconds = self._config.environment.keep_warm or 0
        if seconds >= _SHORTEST_WARM_SECONDS:
            self._warm.keep(seconds)
