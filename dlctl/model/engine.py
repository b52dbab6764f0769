"""The forward pass, backward pass and optimizer step that training and the memory trace share."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlctl import torch_compat
from dlctl.errors import SettingError
from dlctl.model.batches import to_device
from dlctl.model.factories import build
from dlctl.model.optimizers import build_optimizer, match_strides, set_training
from dlctl.model.seeding import seed_everything
from dlctl.model.step_function import StepFunction, StepResult
from dlctl.model.step_stats import BatchLoss, StepStats, read_floats, sum_losses, values_to_read
from dlctl.model.tensors import ModelTensors
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.factory import Factory


class Batch(NamedTuple):
    """The input of one forward pass. With gradient accumulation, a step has several."""

    data: Any
    examples: int
    """This is 0 for padding, which runs only to take part in the model's own collectives."""
    seed: int | None = None
    """The seed for dropout and other random layers."""


def build_model(config: RunConfig, *, seed: bool = True, shapes_only: bool = False) -> nn.Module:
    """Build the run file's model, seeded so that every task builds the same weights.

    With `shapes_only`, a pretrained model gets random weights, and none are downloaded.
    """
    if seed:
        seed_everything(config.training.seed)
    if not isinstance(config.model, Factory):
        from dlctl.hf.model import build_from_config, build_pretrained

        return build_from_config(config) if shapes_only else build_pretrained(config)
    model = build(config.model, ("model",))
    if not isinstance(model, nn.Module):
        problem = f"{config.model.factory} returned {type(model).__name__}"
        raise SettingError(("model",), problem, "return a torch.nn.Module")
    return model


def _zero_where(condition: Tensor, gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        gradient.values().masked_fill_(condition, 0)
        return gradient
    return gradient.contiguous().masked_fill_(condition, 0)


class TrainingEngine:
    """Holds a model with its step function, optimizer and gradient scaler.

    One update is `forward_backward` (or a strategy's version of it), then `clip_gradients`, then
    `optimizer_step`.

    The last two arguments are for the memory trace. `read` turns a loss or a weight into a float,
    as traced tensors have no values. `kernel_device` is passed to `build_optimizer`.
    """

    def __init__(
        self,
        config: RunConfig,
        model: nn.Module,
        device: torch.device,
        read: Callable[[Any], float] | None = None,
        kernel_device: str | None = None,
    ) -> None:
        self.model = model
        self.device = device
        self.step_function = StepFunction(config, device)
        self.optimizer = build_optimizer(config, model, kernel_device)
        set_training(self.optimizer, True)
        self.scaler = torch.amp.GradScaler(device.type, enabled=config.training.precision == "fp16")
        self._read = read
        self._after_batch = contextlib.ExitStack()
        self._clip_norm = config.training.clip_norm
        # Each loss is scaled by its weight over this, so that full batches need no correction.
        self._full_weight = config.training.batch_size * config.training.accumulate

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the optimizer knows, even in the middle of a step."""
        return dict(self.model.named_parameters())

    def forward_backward(self, batches: Sequence[Batch]) -> StepStats:
        """Leave the gradient of these batches, taken as one, in the parameters."""
        losses: list[BatchLoss] = []
        for batch in batches:
            with self.microbatch(batch):
                objective = self.forward_loss(batch, losses, alone=len(batches) == 1)
                if objective is not None:
                    objective.backward()
                del objective
        stats = sum_losses(losses, self.read(values_to_read(losses)))
        if not stats.weight:
            self.model.zero_grad()
        elif len(batches) > 1:
            self.normalize_gradients(stats)
        return stats

    def read(self, values: Sequence[Any]) -> list[float]:
        """Read these values as floats. Only here does a step make the host wait for the GPU."""
        return list(map(self._read, values)) if self._read else read_floats(values, self.device)

    @contextlib.contextmanager
    def microbatch(self, batch: Batch | None) -> Iterator[None]:
        """Hold this around a batch's `forward_loss` and backward pass."""
        with self._after_batch:
            if batch and not batch.examples:  # Padding must not change BatchNorm's statistics.
                tensors = ModelTensors(self.model)
                self._after_batch.callback(tensors.load, tensors.buffer_copies())
            yield

    def forward_loss(
        self, batch: Batch, losses: list[BatchLoss], *, alone: bool = False
    ) -> Tensor | None:
        """Run the forward pass, add to `losses`, and return what to call backward on, if anything.

        `alone` means that no other batch, here or on another worker, adds to the gradient.
        """
        if batch.seed is not None:
            seed_everything(batch.seed)
        result = self.step_function(self.model, to_device(batch.data, self.device))
        if result is None:
            losses += [BatchLoss.skipped(batch.examples, self.device)] if batch.examples else []
            return None
        weight = batch.examples if result.weight is None else result.weight
        if not isinstance(weight, Tensor) or weight.device.type != result.loss.device.type:
            weight = float(weight)  # It is already on the host.
        if batch.examples:
            loss = result.loss.detach()
            losses.append(BatchLoss(batch.examples, weight, loss, result.summed, result.means))
        if not result.loss.requires_grad:
            return None
        if alone and batch.examples:
            return self.scaler.scale(result.loss)
        self._discard_gradient_if_no_targets(result)
        share: Tensor | float
        if not batch.examples:
            share = 0
        elif result.summed:
            share = 1
        else:
            share = (weight.double() if isinstance(weight, Tensor) else weight) / self._full_weight
        return self.scaler.scale((result.loss * share).to(result.loss.dtype))

    def _discard_gradient_if_no_targets(self, result: StepResult) -> None:
        """Keep a loss of 0/0 from turning the other batches' gradient into NaN."""
        weight = result.weight
        if weight is None or result.has_safe_gradient:
            return
        if isinstance(weight, Tensor) and not weight.is_cpu:
            is_empty = weight == 0  # Reading it here would stall the GPU.
        elif self.read([weight]) == [0]:
            is_empty = torch.ones((), dtype=torch.bool, device=self.device)
        else:
            return
        self._filter_gradients(functools.partial(_zero_where, is_empty))

    def _filter_gradients(self, change: Callable[[Tensor], Tensor]) -> None:
        """Pass each gradient of the present batch through `change`, before it is accumulated."""
        for parameter in self.named_parameters().values():
            if parameter.requires_grad:
                self._after_batch.callback(parameter.register_hook(change).remove)

    def normalize_gradients(self, total: StepStats, averaged_over: int = 1) -> None:
        """Rescale the gradients, now that the step's total weight is known."""
        if not total.weight:
            return
        factor = averaged_over * (1 if total.summed else self._full_weight / total.weight)
        if not math.isclose(factor, 1, rel_tol=2e-7):
            for gradient in self._gradients():
                gradient.mul_(factor)

    def has_gradients(self) -> bool:
        return bool(self._gradients())

    def clip_gradients(self) -> None:
        """Undo fp16's loss scaling, and clip the gradients if `training.clip_norm` is set."""
        if self.scaler.is_enabled() and not torch_compat.has_scale(self.scaler):
            # The scaler initializes itself at its first loss, and an idle worker has had none.
            self.scaler.scale(torch.zeros((), device=self.device))
        self.scaler.unscale_(self.optimizer)
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_norm)

    def optimizer_step(self) -> None:
        """Apply the gradients, and release them."""
        for group in (each for each in self.optimizer.param_groups if each.get("fused")):
            for each in group["params"]:
                match_strides(each, self.optimizer.state.get(each, {}))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._release_gradients()

    def learning_rate(self) -> float | None:
        """Return the learning rate of the first parameter group, if the optimizer has one."""
        rate = self.optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def _release_gradients(self) -> None:
        if hasattr(self.optimizer, "zero_grad"):  # Some optimizers keep their own gradients.
            self.optimizer.zero_grad()
        self.model.zero_grad()

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self.model.parameters() if each.grad is not None]
