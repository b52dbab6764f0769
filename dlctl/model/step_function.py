"""The step function, which takes a model and a batch and returns the loss.

Training and evaluation run it, and the memory report traces it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from dlctl.errors import TrainingError
from dlctl.model.factories import build_function
from dlctl.model.forward_kwargs import forward_kwargs
from dlctl.model.loss_normalization import IGNORE_INDEX, LossRecorder
from dlctl.spec.run.config import RunConfig

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class StepResult:
    """The loss of one batch, with what is needed to combine it with other batches."""

    loss: Tensor
    weight: Tensor | float | None = None
    """The denominator of the mean loss. None stands for the number of examples."""
    summed: bool = False
    """Whether the loss is a sum, so that batches are added and not averaged."""
    means: dict[str, Any] = field(default_factory=dict)
    """Any other metrics that a custom step has returned."""
    has_safe_gradient: bool = False
    """Whether the gradient is zero, and not NaN, when the batch has no targets."""
    # The rest is kept for evaluation only.
    outputs: Any = None
    targets: Any = None
    hits: tuple[Tensor, Tensor] | None = None
    """The number of correct predictions, and the number of targets."""


class StepFunction:
    """Runs the model and the loss, or else the user's custom `step`, under autocast.

    The functions come from the run file. Without a `config`, they are `loss` and `custom`.
    """

    def __init__(
        self, config: RunConfig | None, device: torch.device, loss: Any = None, custom: Any = None
    ) -> None:
        self._custom, self._loss = custom, loss
        if config and config.step:
            self._custom = build_function(config.step, ("step",))
        elif config and config.loss:
            self._loss = build_function(config.loss, ("loss",))
        for function in (self._custom, self._loss):
            if isinstance(function, nn.Module):
                function.to(device)
        self._device = device
        self._dtype = AUTOCAST_DTYPES.get(config.training.precision) if config else None

    def untrained_parameters(self) -> list[str]:
        """Name the parameters of a loss or step that is a module. dlctl does not train them."""
        modules = (each for each in (self._custom, self._loss) if isinstance(each, nn.Module))
        return [name for each in modules for name, p in each.named_parameters() if p.requires_grad]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._dtype)

    def __call__(
        self, model: nn.Module, batch: Any, *, evaluating: bool = False
    ) -> StepResult | None:
        """Run the forward pass and the loss. None means that the batch is to be skipped."""
        if batch is None and not self._custom:
            return None
        recorder = LossRecorder(keep_scores=evaluating)
        with self.autocast():
            if self._custom:
                with recorder:
                    returned = self._custom(model, batch)
                if returned is None:
                    return None
                result = _read_step_result(returned)
                del returned
            elif isinstance(batch, Mapping):
                with recorder:
                    result = _read_model_result(*forward(model, batch))
            else:
                outputs, targets = forward(model, batch)
                with recorder:
                    loss = _scalar(self._loss(outputs, targets), "the loss")
                summed = getattr(self._loss, "reduction", None) == "sum"
                result = StepResult(loss, summed=summed, outputs=outputs, targets=targets)
        self._find_denominator(result, recorder, evaluating)
        if not evaluating:
            result.outputs = result.targets = None
        return result

    def _find_denominator(
        self, result: StepResult, recorder: LossRecorder, evaluating: bool
    ) -> None:
        """Fill in what the loss was divided by and, when evaluating, the correct predictions."""
        scores, classes = result.outputs, None if self._custom else result.targets
        ignored = getattr(self._loss, "ignore_index", IGNORE_INDEX)
        result.summed |= result.weight is None and recorder.is_sum(result.loss)
        if source := recorder.source_of(result.loss):
            scores, classes, ignored = source.scores, source.target, source.ignore_index
            if result.weight is None:
                result.weight = source.denominator()
                result.has_safe_gradient = source.class_weights is None
                result.summed = source.reduction == "sum"
        elif result.weight is None and _is_class_indices(classes):
            # The model has added a term to this loss, and may have shifted the labels for it.
            if call := recorder.only_call:
                scores, classes, ignored = call.scores, call.target, call.ignore_index
            result.weight = (classes != ignored).sum()
        if evaluating and not self._custom and _is_class_indices(classes):
            result.hits = _count_correct(scores, classes, ignored)


def forward(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Return the model's outputs for a tuple or mapping batch, and the batch's targets."""
    if isinstance(batch, Mapping):
        arguments = forward_kwargs(model, batch)
        return model(**arguments), arguments.get("labels", batch.get("labels"))
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return model(*batch[:-1]), batch[-1]
    raise TrainingError(
        f"a batch is a {type(batch).__name__} with no target",
        "make each example a tuple (*inputs, target) or a mapping, or set `step`",
    )


def metric_outputs(outputs: Any) -> Any:
    """Return what metrics get of a mapping batch's outputs: the logits, or all but the loss."""
    logits = _output_field(outputs, "logits")
    if type(outputs) in (tuple, list) and outputs[1:] and getattr(outputs[0], "ndim", None) == 0:
        return outputs[1]
    if logits is None and isinstance(outputs, Mapping):
        return {name: value for name, value in outputs.items() if name != "loss"}
    return outputs if logits is None else logits


def _output_field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _read_model_result(outputs: Any, targets: Any) -> StepResult:
    loss = _output_field(outputs, "loss")
    first = outputs[0] if type(outputs) in (tuple, list) and outputs else outputs
    if loss is None and isinstance(first, Tensor) and not first.ndim:
        loss = first  # Hugging Face's models return it so with return_dict=False.
    if loss is None:
        raise TrainingError(
            f"the model was called as model(**batch), and its {type(outputs).__name__} has no loss",
            "put `labels` in the batch and return a result that holds `loss`",
            "or make each example a tuple (*inputs, target), or set `step`",
        )
    loss = _scalar(loss, "the model's loss")
    return StepResult(loss, outputs=metric_outputs(outputs), targets=targets)


def _read_step_result(returned: Any) -> StepResult:
    if not isinstance(returned, Mapping):
        return StepResult(_scalar(returned, "the result of step"))
    means = dict(returned)
    loss = _scalar(means.pop("loss", None), "`loss` in the result of step")
    weight, outputs, targets = (means.pop(name, None) for name in ("weight", "outputs", "targets"))
    if isinstance(weight, Tensor):
        weight = _scalar(weight, "`weight` in the result of step").detach()
    for name, value in means.items():
        if isinstance(value, Tensor):
            means[name] = _scalar(value, f"`{name}` in the result of step").detach()
        elif not hasattr(value, "__float__"):
            raise TrainingError(f"`{name}` in the result of step is not a number", "return a mean")
    return StepResult(loss, weight, means=means, outputs=outputs, targets=targets)


def _scalar(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        kind = "missing" if value is None else f"a {type(value).__name__}"
        raise TrainingError(
            f"{what} is {kind}", "return the mean loss as a tensor, without .item()"
        )
    if value.numel() != 1:
        raise TrainingError(f"{what} has shape {list(value.shape)}", "reduce it with .mean()")
    return value.reshape(()) if value.ndim else value


def _is_class_indices(target: Any) -> TypeGuard[Tensor]:
    return isinstance(target, Tensor) and not (
        target.is_floating_point() or target.is_complex() or target.dtype == torch.bool
    )


def _count_correct(scores: Any, classes: Tensor, ignored: int) -> tuple[Tensor, Tensor] | None:
    if not isinstance(scores, Tensor) or scores.ndim != classes.ndim + 1 or scores.ndim < 2:
        return None
    for axis in (1, scores.ndim - 1):  # torch has classes on axis 1, and many models last.
        if scores.shape[axis] > 1 and scores.select(axis, 0).shape == classes.shape:
            counted = classes != ignored
            return ((scores.argmax(axis) == classes) & counted).sum(), counted.sum()
    return None
