"""Where traces come from: hollow tensors if they can, else real steps."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from dlctl.errors import DlctlError, SettingError
from dlctl.memory.cuda.autocast import allowing_cuda_autocast
from dlctl.memory.messages import StepMode
from dlctl.memory.trace.measure import RealTracer, require_free_ram
from dlctl.memory.trace.process_baseline import ProcessBaseline
from dlctl.memory.trace.sample_batches import (
    DatasetCache,
    SampleBatches,
    SkippedBatchError,
    SyntheticBatches,
)
from dlctl.memory.trace.step_trace import Trace
from dlctl.memory.trace.tracer import Tracer
from dlctl.memory.trace.unbacked_tensor import Untraceable
from dlctl.memory.trace.user_errors import failing_line, is_in_project
from dlctl.model.activations.layer_selection import choose_modes
from dlctl.model.factories import resolve
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig

Result = TypeVar("Result")
USER_FAILURES = (Exception, SystemExit, Untraceable)


class TraceSource:
    def __init__(
        self,
        config: RunConfig,
        mode: StepMode,
        device: str,
        cache: CacheSettings,
        data: DatasetCache | None = None,
    ) -> None:
        """Builds the model and the batch, and makes the first trace, under `cache`."""
        self._config, self._mode, self._device = config, mode, device
        self.data = data or DatasetCache()
        self._obstacle: str | None = None
        with allowing_cuda_autocast() if device == "cuda" else contextlib.nullcontext():
            self._start(cache)

    def _start(self, cache: CacheSettings) -> None:
        tracer, obstacle = self._build_hollow()
        interpreter = ProcessBaseline(without=self.data.growth)
        if tracer:
            choose_modes(tracer.model, cache)  # a wrong pattern need not wait for the data
        self.samples = run_user_code("the data cannot be built", self._build_samples)
        if tracer:
            try:
                self.first = self._first_trace(tracer, cache)
            except SettingError:
                raise
            except USER_FAILURES as error:
                obstacle = error
        if obstacle or not tracer:
            tracer = self._fall_back(tracer, obstacle, cache)
        self.tracer: Tracer = tracer
        self.interpreter_bytes = interpreter.size()

    def trace(self, batch_size: int, cache: CacheSettings, *, survey: bool = False) -> Trace:
        return run_user_code(
            f"a batch of {batch_size:,} cannot be traced",
            lambda: self.tracer.trace(self.samples, batch_size, cache, survey=survey),
        )

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        return run_user_code(
            "it cannot be traced",
            lambda: _unskipped(samples, lambda: self.tracer.trace_evaluation(samples, batch_size)),
        )

    def assumptions(self) -> list[str]:
        found = [*self.samples.assumptions, *self.tracer.guesses]
        return [*found, self.fallback_note] if self.fallback_note else found

    @property
    def fallback_note(self) -> str | None:
        if not isinstance(self.tracer, RealTracer):
            return None
        ran = self.tracer.batches_run[self._config.training.batch_size]
        return (
            f"the model cannot be traced ({self._obstacle}), so real steps were measured, "
            f"with {ran}; other data may need more"
        )

    def _first_trace(self, tracer: Tracer, cache: CacheSettings) -> Trace:
        size = self._config.training.batch_size
        return _unskipped(self.samples, lambda: tracer.trace(self.samples, size, cache))

    def _build_hollow(self) -> tuple[Tracer | None, BaseException | None]:
        config = self._config
        # Imports are not part of the model, and must leave real tensors behind.
        run_user_code("the model cannot be built", lambda: resolve(config.model, ("model",)))
        try:
            return Tracer(config, self._mode, self._device), None
        except SettingError:
            raise
        except (ImportError, OSError, SystemExit) as error:
            raise _failure("the model cannot be built", error) from None
        except USER_FAILURES as error:
            return None, error

    def _build_samples(self) -> SampleBatches:
        example = self._config.example
        return SyntheticBatches(example) if example else self.data.samples(self._config, "train")

    def _fall_back(
        self, hollow: Tracer | None, obstacle: BaseException | None, cache: CacheSettings
    ) -> Tracer:
        assert obstacle is not None
        config = self._config
        self._obstacle = describe_error(obstacle)
        try:
            require_free_ram(_least_bytes(hollow.model, self._mode) if hollow else 0)
        except DlctlError as lack:
            error = _failure("the model cannot be traced", obstacle)
            error.hints.append(f"real steps cannot stand in: {lack.message}")
            raise error from None
        if config.example and config.data.train:
            try:
                self.samples = self.data.samples(config, "train")  # real values serve better
            except USER_FAILURES:
                self.samples.assumptions.append("data.train could not be built here")
        gc.collect()
        tracer = run_user_code(
            "the model cannot be built", lambda: RealTracer(config, self._mode, self._device)
        )
        self.first = run_user_code("a step fails", lambda: self._first_trace(tracer, cache))
        return tracer


def _unskipped(samples: SampleBatches, trace: Callable[[], Trace]) -> Trace:
    """Trace, and go on to other examples for as long as the step skips their batch."""
    while True:
        try:
            return trace()
        except SkippedBatchError:
            if not samples.take_others():
                raise


def _least_bytes(model: nn.Module, mode: StepMode) -> int:
    """Weights, and for those that train a gradient and two moments."""
    known = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    return sum(p.nbytes * (4 if mode == "training" and p.requires_grad else 1) for p in known)


def run_user_code(what: str, action: Callable[[], Result]) -> Result:
    try:
        return action()
    except DlctlError:
        raise
    except USER_FAILURES as error:
        raise _failure(what, error) from None


def _failure(what: str, error: BaseException) -> DlctlError:
    shown = None if isinstance(error, Untraceable) else _own_traceback(error)
    return DlctlError(f"{what}: {describe_error(error)}", traceback=shown)


def describe_error(error: BaseException, subject: str = "the step") -> str:
    """Describe an error in one line. `subject` stands in if no line of user code raised it."""
    line = failing_line(error) or subject
    if isinstance(error, Untraceable):
        return f"{line} {error}"
    text = str(error).strip().partition("\n")[0]
    return f"{line} raised {type(error).__name__}{': ' if text else ''}{text}"


def _own_traceback(error: BaseException) -> str | None:
    """The frames of the project alone; a library's would bury them."""
    stack = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in stack if is_in_project(frame.filename)]
    return "".join(traceback.format_list(own)) if len(own) > 1 else None
