"""The tasks of `dlctl plan`, which time a few steps of the real trainer and keep nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import all_gather_json
from dlctl.errors import TrainingError
from dlctl.hf.hub import use_shipped_model
from dlctl.model.rows import local_part
from dlctl.protocol.paths import CODE
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_specs import TrainingTaskSpec, TrialResult
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.entry import start_task
from dlctl.training.runtime.allocator import peak_bytes
from dlctl.training.runtime.failure import describe_failure
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.engine import ShardedEngine
from dlctl.training.strategies.base import StepOutcome, Strategy
from dlctl.training.trainer import Trainer
from dlctl.training.worker import build_worker, make_strategy
from dlctl.training.worker_state import WorkerState

_WARM_UP_SECONDS, _MEASURE_SECONDS, _LINK_SECONDS = 0.2, 1.0, 0.3
_FIRST_PROBE_BYTES, _LARGEST_PROBE_BYTES = 1 << 20, 64 << 20


def time_steps(context: TaskContext[TrainingTaskSpec]) -> None:
    """Time whole steps, with all that the run's strategy sends."""
    _run_trial(context, make_strategy)


def time_compute_and_link(context: TaskContext[TrainingTaskSpec]) -> None:
    """Time steps that send nothing between replicas, and then an all-reduce of a bounded size."""
    _run_trial(context, _NoExchange)


class _NoExchange(Strategy):
    """Each replica trains alone, as under parameter averaging with a round that never ends."""

    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        engine = self.worker.engine
        if isinstance(engine, ShardedEngine):
            microbatches = batches.with_padding if batches else self.worker.loader.padding_step()
            local, total, has_data = engine.step_together(microbatches, batches is not None)
        elif has_data := bool(batches):
            local = total = engine.forward_backward(batches.with_padding if batches else ())
        self._is_out_of_data = not has_data
        return StepOutcome(local, total) if has_data else None

    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        self.worker.progress.advance(outcome.local)
        return self.worker.progress.step


def _run_trial(
    context: TaskContext[TrainingTaskSpec], strategy_for: Callable[[TaskRuntime], Strategy]
) -> None:
    use_shipped_model(context.folder)
    try:
        runtime = TaskRuntime(context)
        checkpoints, strategy = CheckpointManager(runtime), strategy_for(runtime)
        start_task(runtime, checkpoints)
        worker, trainer = build_worker(runtime, checkpoints, strategy)
        trainable = [each for each in worker.engine.model.parameters() if each.requires_grad]
        result = TrialResult(
            step_seconds=_StepTimer(worker, trainer, strategy).measure(),
            peak_bytes=max(all_gather_json(peak_bytes(runtime.device))),
            epoch_examples=worker.loader.expected_length,
            trainable=[each.numel() for each in trainable],
            all_reduce_seconds=0,
            latency_seconds=0,
        )
        if isinstance(strategy, _NoExchange):
            size = sum(local_part(each).nbytes for each in trainable)
            result["latency_seconds"], result["all_reduce_seconds"] = _time_link(worker, size)
        context.emit({"type": "answer", "result": result})
    except BaseException as error:
        context.emit(describe_failure(error, context.folder / CODE))


class _StepTimer:
    """Runs steps in blocks, after each of which the workers agree on whether to go on."""

    def __init__(self, worker: WorkerState, trainer: Trainer, strategy: Strategy) -> None:
        self._worker, self._trainer, self._strategy = worker, trainer, strategy
        settings = strategy.settings
        self._round_length = settings.averaging_frequency if settings.is_streaming else 1

    def measure(self) -> float:
        """Return the mean seconds of a step. The first steps compile and allocate, and are slow."""
        self._worker.engine.model.train()
        self._strategy.begin_steps(until=math.inf)
        steps, seconds = self._run(1)
        if seconds < _MEASURE_SECONDS:
            steps, seconds = self._run_for(_WARM_UP_SECONDS, 1)
        steps, seconds = self._run_for(_MEASURE_SECONDS, math.ceil(steps / seconds / 2))
        if not steps:
            raise TrainingError("data.train gave no examples", "check its factory")
        return seconds / steps

    def _run_for(self, duration: float, block: int) -> tuple[int, float]:
        block = max(1, round(block / self._round_length)) * self._round_length
        steps, seconds = 0, 0.0
        while seconds < duration:
            more_steps, more_seconds = self._run(block)
            steps, seconds = steps + more_steps, seconds + more_seconds
        return steps, seconds

    def _run(self, count: int) -> tuple[int, float]:
        """Return the steps that found data, and the seconds of the slowest worker."""
        worker, strategy, reporter = self._worker, self._strategy, self._worker.runtime.reporter
        first_step, began = reporter.step, time.monotonic()
        for _ in range(count):
            if not strategy.should_step():
                if strategy.end_steps():
                    worker.begin_epoch(worker.progress.epoch + 1)
                strategy.begin_steps(until=math.inf)
            self._trainer.train_step()
            strategy.after_step()
        worker.runtime.streams.synchronize()
        steps, seconds = zip(
            *all_gather_json([reporter.step - first_step, time.monotonic() - began]), strict=True
        )
        return max(steps), max(seconds)


def _time_link(worker: WorkerState, gradient_bytes: int) -> tuple[float, float]:
    """Return the seconds to all-reduce one number, and the gradients. A large size is scaled up."""
    runtime = worker.runtime
    group = worker.sharded.groups.between_replicas if worker.sharded else None

    def all_reduce(size: int) -> float:
        buffer = torch.zeros(max(1, size // 4), device=runtime.device)
        all_gather_json(None)  # All workers begin together.
        began = time.monotonic()
        dist.all_reduce(buffer, group=group)
        runtime.streams.synchronize()
        return float(max(all_gather_json(time.monotonic() - began)))

    latency = min(all_reduce(0) for _ in range(3))
    gradient_bytes = max(all_gather_json(gradient_bytes))
    largest = min(gradient_bytes, _LARGEST_PROBE_BYTES)
    size = min(_FIRST_PROBE_BYTES, largest)
    while (seconds := all_reduce(size)) < _LINK_SECONDS and size < largest:
        size = min(2 * size, largest)
    if seconds < _LINK_SECONDS:  # A short time is easily disturbed.
        seconds = sorted([seconds, all_reduce(size), all_reduce(size)])[1]
    return latency, latency + max(0, seconds - latency) * gradient_bytes / size
