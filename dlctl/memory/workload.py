"""The user's model with the step that is reported on, for traces and for real steps alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dlctl.memory.estimate import Purpose
from dlctl.model.batches import to_device
from dlctl.model.inference import Predictor, inputs_of
from dlctl.model.learner import Batch, Learner, build_model
from dlctl.model.step import Step
from dlctl.spec.run import RunConfig
from dlctl.spec.strategy import PARAMETER_SERVER


class Workload:
    def __init__(self, config: RunConfig, mode: Purpose, device: torch.device) -> None:
        self.config = config
        self.training = mode == "training"
        self.model = build_model(config).to(device).train(self.training)
        self.learner: Learner | None = None
        self._device = device
        self._predictor = None if self.training else Predictor(config, device)

    def prepare(self, batch: Any, read: Callable[[Any], float] = float) -> None:
        """Give lazy layers their shapes, and make the optimizer."""
        if self.learner or not self.training:
            return
        if any(map(nn.parameter.is_lazy, self.model.state_dict(keep_vars=True).values())):
            with torch.no_grad():
                Step(self.config, self._device)(self.model.eval(), to_device(batch, self._device))
            self.model.train()
        self.learner = Learner(self.config, self.model, self._device, read=read)

    def needed_part(self, batch: Any) -> Any:
        return batch if self.training else inputs_of(self.model, batch)

    def step(self, batch: Any, size: int, before_update: Callable[[], None] = lambda: None) -> None:
        if self.learner is None:
            assert self._predictor
            self._predictor(self.model, to_device(batch, self._device))
            return
        # From the second batch on, gradients are there already, and each batch is like the last.
        several = self.config.training.accumulate > 1 or self.config.data.partition == "weighted"
        self.learner.accumulate([Batch(batch, size)] * (1 + several))
        before_update()
        if self.config.strategy.kind == PARAMETER_SERVER:  # the ps tasks make the update
            self.model.zero_grad()
        elif self.learner.has_gradients():
            self.learner.clip()
            self.learner.update()
