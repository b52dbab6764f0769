"""This module runs the user's model and step, in the same way for traces and for real steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dlctl.errors import SettingError
from dlctl.hf.half_on_cpu import widen_slow_layers
from dlctl.memory.cuda.autocast import HALF_DTYPES
from dlctl.memory.messages import StepMode
from dlctl.memory.ops.dispatch import paused
from dlctl.memory.trace.fake_process_group import FakeProcessGroup
from dlctl.memory.trace.sample_batches import SkippedBatchError
from dlctl.memory.trace.step_trace import OutputBytes
from dlctl.model.batches import tensors_in, to_device
from dlctl.model.engine import Batch, TrainingEngine, build_model
from dlctl.model.inference import Predictor, inference_inputs
from dlctl.model.step_function import StepFunction, forward, metric_outputs
from dlctl.spec.run.config import RunConfig
from dlctl.training.evaluation.evaluate import eval_mode
from dlctl.training.sharding.dtensor_guards import ShardedTensorError
from dlctl.training.sharding.engine import OPTIMIZER_HINT, ShardedEngine
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.sharding.sharded_model import ShardedModel


class Workload:
    """The run's model with its training, evaluation or inference step.

    `kernel_device` is the device type that the optimizer's kernel is chosen for, if not `device`.
    With `shards`, the model is sharded over that many workers of the fake process group.
    """

    def __init__(
        self,
        config: RunConfig,
        mode: StepMode,
        device: torch.device,
        kernel_device: str | None = None,
        shards: int | None = None,
    ) -> None:
        self.config = config
        self.training = mode == "training"
        self.sharded = _build_sharded(config, device, shards) if shards else None
        model = (
            self.sharded.model if self.sharded else build_model(config, shapes_only=True).to(device)
        )
        if config.pretrained and self.training and (kernel_device or device.type) == "cpu":
            with paused():  # It asks torch about the CPU, with an operator.
                widen_slow_layers(model)
        self.model = model.train(self.training)
        self.engine: TrainingEngine | None = None
        self._device, self._kernel_device = device, kernel_device
        self._predictor = None if self.training else Predictor(config, device)

    def prepare(self, batch: Any, read: Callable[[Any], float] = float) -> None:
        """Give lazy layers their shapes, and make the optimizer."""
        if self.engine or not self.training:
            return
        if self.sharded:
            self.engine = ShardedEngine(self.config, self.sharded, read, self._kernel_device)
            return
        if any(map(nn.parameter.is_lazy, self.model.state_dict(keep_vars=True).values())):
            with torch.no_grad():
                StepFunction(self.config, self._device)(
                    self.model.eval(), to_device(batch, self._device)
                )
            self.model.train()
        self.engine = TrainingEngine(
            self.config, self.model, self._device, read=read, kernel_device=self._kernel_device
        )

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        assert self.engine
        return self.engine.optimizer

    def model_inputs(self, batch: Any) -> Any:
        return batch if self.training else inference_inputs(self.model, batch)

    def step(self, batch: Any, size: int, before_update: Callable[[], None] = lambda: None) -> bool:
        """Run one step. Return False if the step function skipped the batch."""
        if self.engine is None:
            assert self._predictor
            self._predictor(self.model, to_device(batch, self._device))
            return True
        # Two batches are enough for accumulation, as every later one is like the second.
        several = self.config.training.accumulate > 1 or self.config.data.partition == "weighted"
        batches = [Batch(batch, size)] * (1 + several)
        if self.engine.forward_backward(batches).skipped == len(batches):
            return False
        before_update()
        if self.config.strategy.traits.uses_ps_tasks:  # the ps tasks make the update
            self.model.zero_grad()
        elif self.engine.has_gradients():
            self.engine.clip_gradients()
            with self._explaining_optimizer_errors():
                self.engine.optimizer_step()
        return True

    @contextlib.contextmanager
    def _explaining_optimizer_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, AssertionError, ValueError, TypeError, ShardedTensorError) as error:
            if not self.sharded:
                raise
            name, cause = type(self.optimizer).__name__, str(error).partition("\n")[0]
            problem = f"{name} cannot update sharded weights: {cause}"
            raise SettingError(("optimizer",), problem, OPTIMIZER_HINT) from None

    def evaluate(self, batch: Any) -> OutputBytes:
        """Evaluate one batch as training does, and return the size of what is kept for metrics."""
        assert self.engine
        step = self.engine.step_function
        with eval_mode(self.model):
            result = step(self.model, batch, evaluating=True)
            if result is None:
                raise SkippedBatchError("the step returned None for data.eval's largest batch")
            if not self.config.metrics:
                return OutputBytes()
            if result.outputs is None:  # a custom step function returned no outputs
                with step.autocast():
                    outputs, result.targets = forward(self.model, batch)
                result.outputs = metric_outputs(outputs) if isinstance(batch, Mapping) else outputs
        kept = list(tensors_in((result.outputs, result.targets)))
        # Half precision is widened to float32 first, and then concatenated.
        joined = (each.nbytes * (4 if each.dtype in HALF_DTYPES else 1) for each in kept)
        return OutputBytes(sum(each.nbytes for each in kept), sum(joined))


def _build_sharded(config: RunConfig, device: torch.device, shards: int) -> ShardedModel:
    """Build the first worker's shard, which is the largest. Replicas do not change its memory."""
    with paused():
        groups = ShardGroups([list(range(shards))], device, replicas_sync=False)
    before = FakeProcessGroup.collectives
    model = build_model(config, shapes_only=True)
    if FakeProcessGroup.collectives > before:
        raise SettingError(
            ("model",),
            "its factory waits for other workers, but sharded workers build it one after another",
            "remove the barrier or other collective from the factory",
        )
    return ShardedModel(model, config, groups, device)
