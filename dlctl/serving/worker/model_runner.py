"""A model with its weights, which answers batches of raw tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from dlctl.errors import DlctlError, InferenceError, SpecError, error_from_record
from dlctl.protocol.frames import JsonObject
from dlctl.serving.errors import CudaContextError, IndexRangeError, error_reply
from dlctl.serving.tensors import RawTensors
from dlctl.serving.worker.index_check import check_embedding_indices
from dlctl.serving.worker.model_loader import load_weights
from dlctl.serving.worker.model_spec import ModelSpec
from dlctl.serving.worker.signature import Named, find_signature
from dlctl.serving.worker.tensor_codec import flatten, from_raw, to_raw
from dlctl.serving.worker.text_codec import find_text, text_from_raw, text_to_raw
from dlctl.spec.run.example import TEXT
from dlctl.training.runtime.failure import describe_failure


class ModelRunner:
    def __init__(
        self,
        recipe: ModelSpec,
        files: Mapping[str, str],
        origin: str,
        device: torch.device,
        batch_limit: int,
    ) -> None:
        model = recipe.build()
        load_weights(model, files, origin)
        self._model, self._device = model.to(device).eval(), device
        check_embedding_indices(self._model)
        self._call = recipe.make_call(device)
        self._is_for_http = recipe.example is not None
        self.signature: JsonObject | None = None
        if recipe.example is not None:
            try:
                with self._checking_cuda():
                    self.signature = find_signature(
                        model,
                        lambda inputs: self._outputs(inputs, with_text=True)[1],
                        recipe.example,
                        batch_limit,
                    )
            except Exception as error:
                raise _failed_warm_up(error) from None
        inputs = self.signature["inputs"] if self.signature else ()
        self._narrowed = {each["key"] for each in inputs if each["dtype"] == "bfloat16"}
        outputs = self.signature["outputs"] if self.signature else ()
        self._text_outputs = {each["key"] for each in outputs if each["dtype"] == TEXT}

    def run(self, inputs: RawTensors) -> tuple[JsonObject, RawTensors]:
        given: Named = {
            name: text_from_raw(raw) if raw.dtype == TEXT else from_raw(raw)
            for name, raw in inputs.items()
        }
        given |= {name: given[name].bfloat16() for name in self._narrowed}
        with self._checking_cuda():
            form, outputs = self._outputs(given, with_text=bool(self._text_outputs))
            return {"form": form}, {
                name: to_raw(each) if torch.is_tensor(each) else text_to_raw(each)
                for name, each in outputs.items()
                if torch.is_tensor(each) or name in self._text_outputs
            }

    @contextlib.contextmanager
    def _checking_cuda(self) -> Iterator[None]:
        """Raise CudaContextError if the block broke the CUDA context, whatever else it raised.

        A kernel's failure shows at some later call, under any name, or only in the next batch.
        """
        try:
            yield
        finally:
            if self._device.type == "cuda":
                try:
                    torch.cuda.current_stream(self._device).synchronize()
                except RuntimeError as error:
                    cause = str(error).strip().partition("\n")[0]
                    raise CudaContextError(
                        f"a kernel on {self._device} failed on this input: {cause}",
                        "the usual cause is an index out of range, such as a token id or a label",
                        "the same input with --device cpu gives the exact error",
                    ) from None

    def _outputs(self, inputs: Named, with_text: bool) -> tuple[Any, Named]:
        named = {
            name: each.to(self._device) if torch.is_tensor(each) else each
            for name, each in inputs.items()
        }
        placed = [named.pop(name) for name in inputs if name.isdigit()]
        with torch.no_grad():
            result = self._call(self._model, placed, named)
        outputs: Named = {}
        form = flatten(result, outputs)
        text = find_text(result, outputs) if with_text else {}
        if not (form or text):
            hint = "give a `predict` that returns tensors"
            raise InferenceError(
                f"the model returned a {type(result).__name__} with no tensor", hint
            )
        for name, tensor in outputs.items():
            if self._is_for_http and tensor.dtype == torch.bfloat16:  # few clients can read it
                outputs[name] = tensor.float()
        return form, outputs | text


def reply_to(work: Callable[[], tuple[JsonObject, RawTensors]]) -> tuple[JsonObject, RawTensors]:
    try:
        return work()
    except BaseException as error:  # a model that calls exit() fails its request alone too
        return error_reply(_explained(error)), {}


def _explained(error: BaseException) -> DlctlError:
    if isinstance(error, DlctlError):
        return error
    told = error_from_record(describe_failure(error, Path.cwd())["error"])
    return InferenceError(f"the model raised {told.message}", traceback=told.traceback)


def _failed_warm_up(error: Exception) -> DlctlError:
    if isinstance(error, DlctlError) and not isinstance(error, CudaContextError | IndexRangeError):
        return error
    told = _explained(error)
    return SpecError(
        f"on a made-up batch with the shapes of `example`, {told.message}",
        "if it is not called as model(*inputs), name a function with --set predict=FILE.py:NAME",
        "add --update-code if that function was written after the run",
        traceback=told.traceback,
    )
