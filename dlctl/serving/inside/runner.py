"""A model with its weights, which answers batches of raw tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from dlctl.agent.frames import Message
from dlctl.errors import DlctlError, InferenceError, SpecError, error_from_record
from dlctl.serving.inside.loading import load_weights
from dlctl.serving.inside.raw import flatten, from_raw, to_raw
from dlctl.serving.inside.recipes import Recipe
from dlctl.serving.inside.signature import Named, find_signature
from dlctl.serving.tensors import Tensors
from dlctl.training.failure import describe_failure


class Runner:
    def __init__(
        self,
        recipe: Recipe,
        files: Mapping[str, str],
        origin: str,
        device: torch.device,
        batch_limit: int,
    ) -> None:
        model = recipe.build()
        load_weights(model, files, origin)
        self._model, self._device = model.to(device).eval(), device
        self._call = recipe.make_call(device)
        self._is_for_http = recipe.example is not None
        self.signature: Message | None = None
        if recipe.example is not None:
            try:
                self.signature = find_signature(
                    model, lambda inputs: self._outputs(inputs)[1], recipe.example, batch_limit
                )
            except Exception as error:
                raise _failed_warm_up(error) from None
        inputs = self.signature["inputs"] if self.signature else ()
        self._narrowed = {each["key"] for each in inputs if each["dtype"] == "bfloat16"}

    def run(self, inputs: Tensors) -> tuple[Message, Tensors]:
        given = {name: from_raw(raw) for name, raw in inputs.items()}
        form, outputs = self._outputs(given | {n: given[n].bfloat16() for n in self._narrowed})
        return {"form": form}, {name: to_raw(tensor) for name, tensor in outputs.items()}

    def _outputs(self, inputs: Named) -> tuple[Any, Named]:
        named = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        placed = [named.pop(name) for name in inputs if name.isdigit()]
        with torch.no_grad():
            result = self._call(self._model, placed, named)
        outputs: Named = {}
        if not (form := flatten(result, outputs)):
            hint = "give a `predict` that returns tensors"
            raise InferenceError(
                f"the model returned a {type(result).__name__} with no tensor", hint
            )
        for name, tensor in outputs.items():
            if self._is_for_http and tensor.dtype == torch.bfloat16:  # few clients can read it
                outputs[name] = tensor.float()
        return form, outputs


def reply_to(work: Callable[[], tuple[Message, Tensors]]) -> tuple[Message, Tensors]:
    try:
        return work()
    except BaseException as error:  # a model that calls exit() fails its request alone too
        return {"error": _explained(error).to_record()}, {}


def _explained(error: BaseException) -> DlctlError:
    if isinstance(error, DlctlError):
        return error
    told = error_from_record(describe_failure(error, Path.cwd())["error"])
    return InferenceError(f"the model raised {told.message}", traceback=told.traceback)


def _failed_warm_up(error: Exception) -> DlctlError:
    if isinstance(error, DlctlError):
        return error
    told = _explained(error)
    return SpecError(
        f"on a made-up batch with the shapes of `example`, {told.message}",
        "if it is not called as model(*inputs), name a function with --set predict=FILE.py:NAME",
        traceback=told.traceback,
    )
