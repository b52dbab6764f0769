"""This module fits a mapping batch to a model's keywords, as Hugging Face's Trainer does."""

from __future__ import annotations

import inspect
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dlctl.errors import TrainingError

_parameters: weakref.WeakKeyDictionary[nn.Module, Mapping[str, inspect.Parameter]]
_parameters = weakref.WeakKeyDictionary()


def forward_kwargs(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rename `label` to `labels` if the model wants that, and drop what it cannot take."""
    if model not in _parameters:
        try:
            _parameters[model] = inspect.signature(model.forward).parameters
        except ValueError:  # TorchScript has no signature.
            return batch
    known = _parameters[model]
    if isinstance(ids := batch.get("input_ids"), list) and ids and isinstance(ids[0], Tensor):
        _reject_lists_for_transformers(model)
    if all(name in known for name in batch):
        return batch
    arguments = dict(batch)
    for name in ("label", "label_ids"):
        if name in arguments and name not in known and "labels" in known.keys() - arguments.keys():
            arguments["labels"] = arguments.pop(name)
    if any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return arguments
    if unused := [name for name in arguments if name not in known]:
        text = f"{type(model).__name__}.forward does not take {', '.join(unused)}, so it is dropped"
        warnings.warn(text, stacklevel=1)
    return {name: value for name, value in arguments.items() if name in known}


def _reject_lists_for_transformers(model: nn.Module) -> None:
    if type(model).__module__.startswith(("transformers.", "peft.")):
        raise TrainingError(
            "each example's input_ids is a list, and the model needs a tensor",
            "return tensors, as dataset.with_format('torch') does",
            "or set data.collate: transformers:default_data_collator",
        )
