"""This module runs the user's model and step, in the same way for traces and for real steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from dlctl.memory.cuda.autocast import HALF_DTYPES
from dlctl.memory.messages import StepMode
from dlctl.memory.trace.sample_batches import SkippedBatchError
from dlctl.memory.trace.step_trace import OutputBytes
from dlctl.model.batches import tensors_in, to_device
from dlctl.model.engine import Batch, TrainingEngine, build_model
from dlctl.model.inference import Predictor, inference_inputs
from dlctl.model.step_function import StepFunction, forward, metric_outputs
from dlctl.spec.run.config import RunConfig
from dlctl.training.evaluation.evaluate import eval_mode


class Workload:
    """The run's model with its training, evaluation or inference step.

    `kernel_device` is the device type that the optimizer's kernel is chosen for, if not `device`.
    """

    def __init__(
        self,
        config: RunConfig,
        mode: StepMode,
        device: torch.device,
        kernel_device: str | None = None,
    ) -> None:
        self.config = config
        self.training = mode == "training"
        self.model = build_model(config).to(device).train(self.training)
        self.engine: TrainingEngine | None = None
        self._device, self._kernel_device = device, kernel_device
        self._predictor = None if self.training else Predictor(config, device)

    def prepare(self, batch: Any, read: Callable[[Any], float] = float) -> None:
        """Give lazy layers their shapes, and make the optimizer."""
        if self.engine or not self.training:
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
            self.engine.optimizer_step()
        return True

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
