"""The forward pass, backward pass and optimizer step of a sharded model."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dlctl import torch_compat
from dlctl.errors import SettingError, TrainingError
from dlctl.model.engine import Batch, TrainingEngine
from dlctl.model.rows import is_sharded, is_split_by_rows, local_part
from dlctl.model.step_function import StepFunction, StepResult
from dlctl.model.step_stats import BatchLoss, StepStats, sum_losses, values_to_read
from dlctl.model.tensors import ModelTensors
from dlctl.spec.run.config import RunConfig
from dlctl.training.sharding.layers import weight_changed_error
from dlctl.training.sharding.sharded_model import ShardedModel, weight_used_outside_error

OPTIMIZER_HINT = "use one that treats each weight alone, such as AdamW or SGD"
SAME_LAYERS_HINT = (
    "turn off layer drop, or name in sharding.layers only layers that every batch runs"
)


class ShardedStep(NamedTuple):
    """What the workers that step together have computed."""

    local: StepStats
    total: StepStats
    any_flag: bool


class ShardedEngine(TrainingEngine):
    """A `TrainingEngine` for a sharded model. Creating one is a collective, as is each method.

    Layers are gathered as they run, so all workers must run the same layers on the same number of
    batches. A worker that is short of batches runs padding.
    """

    def __init__(
        self,
        config: RunConfig,
        sharded: ShardedModel,
        read: Callable[[Any], float] | None = None,
        kernel_device: str | None = None,
    ) -> None:
        super().__init__(config, sharded.model, sharded.device, read, kernel_device)
        self.sharded, self.groups = sharded, sharded.groups
        self.step_function = _ShardedStepFunction(config, sharded)
        self._tensors = ModelTensors(self.model)
        self._used: set[Tensor] = set()
        """The parameters that got a gradient from this worker's batches in this step."""
        self._gradient_filter: Callable[[Tensor], Tensor] | None = None
        self._gradient_norm = torch.zeros(())
        self._has_checked_state = False
        # The scaler would look for overflows in one shard alone, so it is shown the total norm.
        self._overflow_check = torch.optim.SGD([torch.zeros((), device=self.device)])
        for module in sharded.fsdp_modules:
            torch_compat.before_reduce_scatter(module, self._complete_gradients)
        with torch.no_grad():  # FSDP2 takes the first module that runs to be the outermost.
            sharded.run(lambda: None)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return self.sharded.parameters

    def forward_backward(self, batches: Sequence[Batch]) -> StepStats:
        return self.step_together(batches, flag=False).local

    def step_together(self, batches: Sequence[Batch], flag: bool) -> ShardedStep:
        """Leave the gradient of all workers' batches in the shards, and sum their losses.

        Each worker's `flag` travels with the sums, which saves the caller a collective.
        """
        losses: list[BatchLoss] = []
        order = 0
        for number, batch in enumerate(batches, 1):
            self.sharded.set_replicas_sync(number == len(batches))
            self._backward(batch, losses)
            order = zlib.crc32(" ".join(self.sharded.layers_run).encode(), order)
        self._average_whole_gradients()
        self.groups.broadcast_over_step(list(self._tensors.buffers().values()))
        # This read waits for the device, so no work that may still be stuck gets committed.
        waited_for = torch.zeros((), device=self.device)
        local = sum_losses(losses, self.read([waited_for, *values_to_read(losses)])[1:])

        parameters = self.sharded.parameters.values()
        row = [local.examples, local.weight, local.weighted_loss, local.summed, flag, order]
        sums = np.array(row + [each in self._used for each in parameters], dtype=np.float64)
        self.groups.sum_over_step(torch.from_numpy(sums))
        examples, weight, weighted_loss, summed, flags, orders, *users = sums.tolist()
        if orders != order * self.groups.step_size:
            raise TrainingError("the workers ran different layers in one step", SAME_LAYERS_HINT)
        # As in plain PyTorch, the optimizer leaves alone a parameter that no batch has used.
        for parameter, count in zip(parameters, users, strict=True):
            if not count:
                parameter.grad = None
        self._used.clear()
        total = StepStats(round(examples), weight, weighted_loss, bool(summed))
        self.normalize_gradients(total, averaged_over=self.groups.step_size)
        return ShardedStep(local, total, bool(flags))

    def clip_gradients(self) -> None:
        gradients = self._gradients()
        if self.scaler.is_enabled():
            _multiply(gradients, torch.tensor(1 / self.scaler.get_scale()))
        elif self._clip_norm is None:
            return
        self._gradient_norm = self._total_norm()
        if self._clip_norm is not None:
            _multiply(gradients, (self._clip_norm / (self._gradient_norm + 1e-6)).clamp(max=1))

    def optimizer_step(self) -> None:
        if not self._has_overflowed():
            with torch_compat.mixing_dtensors() if self.sharded.whole else contextlib.nullcontext():
                self.optimizer.step()
            self._check_optimizer_state()
        self._release_gradients()

    def _backward(self, batch: Batch, losses: list[BatchLoss]) -> None:
        with self.microbatch(batch):
            objective = self.forward_loss(batch, losses)
            if objective is None:
                raise SettingError(
                    ("sharding", "over"),
                    "a batch was skipped or gave no gradient, but the other workers need this one",
                    "in place of None, return {'loss': loss, 'weight': 0} from `step`",
                )
            with self.sharded.explaining_errors():
                objective.backward()

    def _filter_gradients(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._filter_gradients(change)  # This reaches only the parameters that are not sharded.
        self._gradient_filter = change
        self._after_batch.callback(setattr, self, "_gradient_filter", None)

    def _complete_gradients(self, parameters: list[torch_compat.GatheredParameter]) -> None:
        """Give each gathered parameter of a layer a gradient, as all workers must reduce the same.

        A batch may leave a part of a layer unused, such as one expert of a mixture.
        """
        for sharded, gathered, is_replaced in parameters:
            if is_replaced:
                names = (name for name, each in self.named_parameters().items() if each is sharded)
                raise weight_changed_error(next(names))
            if gathered.grad is not None:
                self._used.add(sharded)
                if self._gradient_filter:
                    gathered.grad = self._gradient_filter(gathered.grad)
            elif sharded.requires_grad and gathered.requires_grad:
                gathered.grad = torch.zeros_like(gathered)

    def _average_whole_gradients(self) -> None:
        trainable = [each for each in self.sharded.whole if each.requires_grad]
        if not trainable:
            return
        self._used.update(each for each in trainable if each.grad is not None)
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in trainable)
        means = torch.cat([each.flatten() for each in gradients]).div_(self.groups.step_size)
        self.groups.sum_over_step(means)
        for each, mean in zip(trainable, means.split([p.numel() for p in trainable]), strict=True):
            each.grad = mean.view_as(each).to(each.dtype, copy=True)

    def _gradients(self) -> list[Tensor]:
        return [local_part(each) for each in super()._gradients()]

    def _total_norm(self) -> Tensor:
        """Return the norm of the whole model's gradient, which is the same on every worker."""
        counts_whole = self.groups.shard == 0
        own = [local_part(g) for g in super()._gradients() if is_sharded(g) or counts_whole]
        squared = nn.utils.get_total_norm(own).to(self.device, torch.float32).square()
        dist.all_reduce(squared, group=self.groups.within_replica)
        return squared.sqrt()

    def _has_overflowed(self) -> bool:
        """Under fp16, adjust the loss scale, and return whether to skip this update."""
        if not self.scaler.is_enabled():
            return False
        self._overflow_check.param_groups[0]["params"][0].grad = self._gradient_norm.clone()
        self.scaler.unscale_(self._overflow_check)
        self.scaler.update()
        return not math.isfinite(self.read([self._gradient_norm])[0])

    def _check_optimizer_state(self) -> None:
        """Refuse state that could not be split among another number of workers."""
        if self._has_checked_state:
            return
        self._has_checked_state = True
        for parameter, state in self.optimizer.state.items():
            for key, value in state.items() if is_sharded(parameter) else ():
                if isinstance(value, Tensor) and not _can_be_resharded(value, parameter):
                    name = type(self.optimizer).__name__
                    problem = f"{name} cannot be sharded, as its {key} is not shaped like a weight"
                    raise SettingError(("optimizer",), problem, OPTIMIZER_HINT)


class _ShardedStepFunction(StepFunction):
    """A step function that runs as the forward pass of the outermost FSDP2 module."""

    def __init__(self, config: RunConfig, sharded: ShardedModel) -> None:
        super().__init__(config, sharded.device)
        self._sharded = sharded

    def __call__(
        self, model: nn.Module, batch: Any, *, evaluating: bool = False
    ) -> StepResult | None:
        results: list[StepResult | None] = []

        def forward() -> Tensor | None:
            result = StepFunction.__call__(self, model, batch, evaluating=evaluating)
            results.append(result)
            if result and is_sharded(result.loss):
                raise weight_used_outside_error()
            if result and result.loss.requires_grad:
                result.loss = result.loss.clone()  # FSDP2 warns about a view.
            return result.loss if result else None

        self._sharded.run(forward)
        return results.pop()


def _multiply(tensors: Sequence[Tensor], factor: Tensor) -> None:
    factors = {device: factor.to(device) for device in {each.device for each in tensors}}
    for each in tensors:
        each.mul_(factors[each.device])


def _can_be_resharded(state: Tensor, parameter: Tensor) -> bool:
    if not is_sharded(state):
        return state.numel() == 1
    return state.shape == parameter.shape and is_split_by_rows(state)
