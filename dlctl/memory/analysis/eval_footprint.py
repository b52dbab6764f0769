"""This module finds the footprint of evaluation, by tracing the largest batch of data.eval."""

from __future__ import annotations

import math

from dlctl.data.sampler import BatchLayout
from dlctl.errors import DlctlError
from dlctl.memory.analysis.step_footprint import allocator_bytes
from dlctl.memory.footprint import EvaluationFootprint
from dlctl.memory.trace.sample_batches import SampleBatches
from dlctl.memory.trace.source import TraceSource
from dlctl.memory.trace.user_errors import run_user_code
from dlctl.spec.run.config import RunConfig


class EvaluationSizer:
    """This class traces evaluation at any batch size. `evaluators` tasks share data.eval."""

    def __init__(self, config: RunConfig, source: TraceSource, evaluators: int) -> None:
        self._config, self._source, self._evaluators = config, source, evaluators
        self._footprints: dict[tuple[int, int | None], EvaluationFootprint | None] = {}
        self.warnings: list[str] = []
        self.assumptions: list[str] = []
        self.lacks_data = False
        self._samples = self._choose_samples()
        self._count = None if self._samples is source.samples else self._samples.count

    def footprint(self, batch_size: int) -> EvaluationFootprint | None:
        """Return the footprint at this `training.batch_size`, or None if it cannot be traced."""
        key = self._largest_batch(batch_size), self._examples(batch_size)
        if key not in self._footprints:
            try:
                self._footprints[key] = self._trace(*key)
            except DlctlError as error:
                self._footprints[key] = None
                if batch_size == self._config.training.batch_size:
                    self.warnings.append(f"evaluation's memory was not checked: {error.message}")
        return self._footprints[key]

    def _choose_samples(self) -> SampleBatches:
        source = self._source
        if self._config.example:
            self.assumptions.append("data.eval was not read: `example` stands for it too")
            return source.samples
        try:
            samples = run_user_code(
                "data.eval cannot be built", lambda: source.data.samples(self._config, "eval")
            )
        except DlctlError as error:
            if error.exit_code != DlctlError.exit_code:
                raise
            self.lacks_data = True
            self.warnings.append(f"evaluation was traced with data.train, as {error.message}")
            return source.samples
        self.assumptions += [f"in data.eval, {text}" for text in samples.assumptions]
        return samples

    def _examples(self, batch_size: int) -> int | None:
        """Return how many examples are evaluated, if that is known."""
        steps = self._config.training.eval_steps
        limits = [self._count, steps and steps * batch_size]
        return min(filter(None, limits), default=None)

    def _largest_batch(self, batch_size: int) -> int:
        """Return the examples in the largest batch, as a small data.eval may not fill one."""
        layout = BatchLayout(self._evaluators, batch_size)
        first_step = min(self._count or layout.step_size, layout.step_size)
        return math.ceil(first_step / math.ceil(first_step / batch_size))

    def _trace(self, size: int, examples: int | None) -> EvaluationFootprint:
        config, source = self._config, self._source
        trace = source.trace_evaluation(self._samples, size)
        if config.metrics and examples is None:
            text = "outputs kept for metrics are left out, as data.eval's length is not known"
            self.assumptions += [text] if text not in self.assumptions else []
        batches = (examples or 0) / size
        ahead = config.data.prefetch * max(1, config.data.loaders)
        on_gpu = source.tracer.device == "cuda"
        return EvaluationFootprint(
            batch_size=size,
            peak_bytes=trace.peak_bytes,
            state_bytes=trace.bytes_of("updater_state"),
            allocator_bytes=allocator_bytes(trace, source.tracer.device)[0],
            waiting_batch_bytes=trace.bytes_of("batch") * (1 + ahead + on_gpu),
            output_bytes=round(trace.outputs.as_made * batches * self._samples.mean_fill),
            joined_output_bytes=round(trace.outputs.joined * batches),
            during_epoch=config.training.eval_every is not None,
        )
