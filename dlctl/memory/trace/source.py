"""This module chooses how a run is traced: with unbacked tensors, or else with real steps."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Callable

from torch import nn

from dlctl.errors import DlctlError, SettingError
from dlctl.memory.cuda.autocast import allowing_cuda_autocast
from dlctl.memory.messages import StepMode
from dlctl.memory.trace.measure import RealTracer, require_free_ram
from dlctl.memory.trace.sample_batches import (
    DatasetCache,
    SampleBatches,
    SkippedBatchError,
    SyntheticBatches,
)
from dlctl.memory.trace.step_trace import Trace
from dlctl.memory.trace.tracer import Tracer
from dlctl.memory.trace.user_errors import (
    USER_FAILURES,
    describe_error,
    run_user_code,
    wrap_user_error,
)
from dlctl.model.activations.layer_selection import choose_modes
from dlctl.model.factories import resolve
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.factory import Factory


class TraceSource:
    """This class holds a run's model and sample batches, and traces them on request.

    It falls back to measuring real steps if the model cannot run on unbacked tensors.
    """

    def __init__(
        self,
        config: RunConfig,
        mode: StepMode,
        device: str,
        cache: CacheSettings,
        data: DatasetCache | None = None,
        shards: int | None = None,
    ) -> None:
        """Build the model and the batch, and make the first trace with the settings `cache`."""
        self._config, self._mode, self._device, self._shards = config, mode, device, shards
        self.data = data or DatasetCache()
        self._fallback_reason: str | None = None
        with allowing_cuda_autocast() if device == "cuda" else contextlib.nullcontext():
            self._start(cache)

    def _start(self, cache: CacheSettings) -> None:
        tracer, trace_error = self._build_tracer()
        baseline = self.data.baseline
        if tracer:
            choose_modes(tracer.model, cache)  # report a wrong pattern before the data is built
        self.samples = run_user_code("the data cannot be built", self._build_samples)
        if tracer:
            try:
                self.first = self._first_trace(tracer, cache)
            except SettingError:
                raise
            except USER_FAILURES as error:
                trace_error = error
        if trace_error or not tracer:
            tracer = self._fall_back(tracer, trace_error, cache)
        self.tracer: Tracer = tracer
        self.interpreter_bytes = baseline.size()

    def trace(self, batch_size: int, cache: CacheSettings, *, track_saves: bool = False) -> Trace:
        return run_user_code(
            f"a batch of {batch_size:,} cannot be traced",
            lambda: self.tracer.trace(self.samples, batch_size, cache, track_saves=track_saves),
        )

    def trace_evaluation(self, samples: SampleBatches, batch_size: int) -> Trace:
        return run_user_code(
            "it cannot be traced",
            lambda: _retry_skipped_batches(
                samples, lambda: self.tracer.trace_evaluation(samples, batch_size)
            ),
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
            f"the model cannot be traced ({self._fallback_reason}), so real steps were measured, "
            f"with {ran}; other data may need more"
        )

    def _first_trace(self, tracer: Tracer, cache: CacheSettings) -> Trace:
        size = self._config.training.batch_size
        return _retry_skipped_batches(self.samples, lambda: tracer.trace(self.samples, size, cache))

    def _build_tracer(self) -> tuple[Tracer | None, BaseException | None]:
        config = self._config
        # Import outside the trace, as tensors that a module makes on import must stay real.
        run_user_code("the model cannot be built", lambda: _import_model(config))
        try:
            return Tracer(config, self._mode, self._device, self._shards), None
        except SettingError:
            raise
        except (ImportError, OSError, SystemExit) as error:
            raise wrap_user_error("the model cannot be built", error) from None
        except USER_FAILURES as error:
            return None, error

    def _build_samples(self) -> SampleBatches:
        example = self._config.example
        if self._config.data.has_text and self._mode == "training":
            example = None  # A stored run has one, but it cannot describe padding or packs.
        return SyntheticBatches(example) if example else self.data.samples(self._config, "train")

    def _fall_back(
        self, shape_tracer: Tracer | None, trace_error: BaseException | None, cache: CacheSettings
    ) -> Tracer:
        assert trace_error is not None
        config = self._config
        self._fallback_reason = describe_error(trace_error)
        try:
            require_free_ram(_least_bytes(shape_tracer.model, self._mode) if shape_tracer else 0)
        except DlctlError as shortage:
            error = wrap_user_error("the model cannot be traced", trace_error)
            error.hints.append(f"real steps cannot stand in: {shortage.message}")
            raise error from None
        if config.example and config.data.train:
            try:
                # Real steps are more accurate with real values.
                self.samples = self.data.samples(config, "train")
            except USER_FAILURES:
                self.samples.assumptions.append("data.train could not be built here")
        gc.collect()
        tracer = run_user_code(
            "the model cannot be built",
            lambda: RealTracer(config, self._mode, self._device, self._shards),
        )
        self.first = run_user_code("a step fails", lambda: self._first_trace(tracer, cache))
        return tracer


def _import_model(config: RunConfig) -> None:
    if isinstance(config.model, Factory):
        resolve(config.model, ("model",))
        return
    from dlctl.hf.loading import load_config, model_class

    importlib.import_module("peft" if config.lora else "dlctl.hf.model")
    if config.data.has_text:  # A worker has these libraries too, so they count in its RAM.
        importlib.import_module("dlctl.hf.dataset")
    model_class(config.model, load_config(config.model))


def _retry_skipped_batches(samples: SampleBatches, trace: Callable[[], Trace]) -> Trace:
    """Trace, and try other examples for as long as the step skips the batch."""
    while True:
        try:
            return trace()
        except SkippedBatchError:
            if not samples.try_other_examples():
                raise


def _least_bytes(model: nn.Module, mode: StepMode) -> int:
    """Count the weights, with a gradient and two Adam moments for each trainable one."""
    known = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    return sum(p.nbytes * (4 if mode == "training" and p.requires_grad else 1) for p in known)
