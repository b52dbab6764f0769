"""Builds the run file's optimizer, and meets the needs of fused and schedule-free optimizers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.errors import SettingError
from dlctl.model.factories import build, parameter_names, resolve
from dlctl.spec.placement.roles import has_several_workers
from dlctl.spec.run.config import RunConfig

_KEY = ("optimizer",)


def build_optimizer(
    config: RunConfig, model: nn.Module, kernel_device: str | None = None
) -> torch.optim.Optimizer:
    """Build the optimizer over the model's trainable parameters.

    `kernel_device` is the device type to choose a fused kernel for, if it is not that of the
    parameters. The memory trace passes it, because it traces a GPU's step on a CPU.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        hint = "at least one needs requires_grad=True"
        raise SettingError(("model",), "the model has no parameters to train", hint)
    factory = resolve(config.optimizer, _KEY)
    wants_model = parameter_names(factory)[:1] == ["model"]
    fused = (
        {"fused": True} if can_fuse(factory, config, trainable, device_type=kernel_device) else {}
    )
    optimizer = build(config.optimizer, _KEY, model if wants_model else trainable, **fused)
    if not hasattr(optimizer, "param_groups"):
        problem = f"{config.optimizer.factory} returned {type(optimizer).__name__}"
        raise SettingError(
            _KEY, problem, "return one torch.optim.Optimizer; it may have several parameter groups"
        )
    _refuse_unsupported(optimizer, config)
    return optimizer


def has_train_eval_modes(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer has `train()` and `eval()`, as schedule-free optimizers do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def set_training(optimizer: Any, training: bool) -> None:
    """Call the optimizer's `train()` or `eval()`, if it has them."""
    if has_train_eval_modes(optimizer):
        optimizer.train() if training else optimizer.eval()


def _refuse_unsupported(optimizer: torch.optim.Optimizer, config: RunConfig) -> None:
    name = type(optimizer).__name__
    hint = "choose another optimizer, or run your own loop with `dlctl train script.py`"
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    # Sharpness-aware minimization (SAM) needs a closure too, and is known by its `second_step`.
    if (closure and closure.default is closure.empty) or hasattr(optimizer, "second_step"):
        raise SettingError(_KEY, f"{name}.step needs a closure, which dlctl does not give", hint)
    if hasattr(optimizer, "fused_backward"):
        problem = f"{name} updates in its own fused_backward, before gradients can be combined"
        raise SettingError(_KEY, problem, hint)
    if not has_train_eval_modes(optimizer):
        return
    problem = f"{name} has train() and eval(), which need the same optimizer state on all workers"
    if remedy := config.strategy.traits.optimizer_sharing_hint(has_several_workers(config)):
        raise SettingError(_KEY, problem, remedy)


def can_fuse(
    factory: Any, config: RunConfig, parameters: list[nn.Parameter], device_type: str | None = None
) -> bool:
    """Return whether to use torch's fused Adam, which is faster and makes no temporary copies.

    Fusing changes the rounding. A single worker on a CPU does not fuse, so that it gives exactly
    plain PyTorch's result. `device_type` overrides the parameters' device type.
    """
    chosen = config.optimizer.args.keys() & {"fused", "foreach", "differentiable", "capturable"}
    if chosen or factory not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    device_types = {device_type or each.device.type for each in parameters}
    if device_types == {"cuda"}:
        return all(each.is_floating_point() for each in parameters)
    on_cpus = device_types == {"cpu"} and has_several_workers(config)
    return (
        (on_cpus or config.sharding.offload)
        and all(each.dtype == torch.float32 for each in parameters)
        and all(nn.parameter.is_lazy(each) or each.is_contiguous() for each in parameters)
    )


def match_strides(parameter: Tensor, state: dict[str, Any]) -> None:
    """Give a parameter, its gradient and its optimizer state the same dense memory layout.

    A fused kernel assumes that layout, but a hook may have given the parameter any other.
    """
    is_contiguous = parameter.is_contiguous()
    if (
        not is_contiguous
        and torch.empty_like(parameter, device="meta").stride() != parameter.stride()
    ):
        parameter.data = parameter.data.clone()

    def differs(value: Any) -> bool:
        if not isinstance(value, Tensor) or value.is_sparse:
            return False
        if is_contiguous and value.is_contiguous():
            return False
        return value.shape == parameter.shape and value.stride() != parameter.stride()

    if (gradient := parameter.grad) is not None and differs(gradient):
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    for name, value in state.items():
        if differs(value):
            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
