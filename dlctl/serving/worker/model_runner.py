"""Loads a model with its weights, and runs batches of raw tensors through it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from dlctl.errors import DlctlError, InferenceError, SpecError
from dlctl.model.tracebacks import to_dlctl_error
from dlctl.protocol.serving import ModelSignature, OutputReply, OutputStructure, Reply
from dlctl.serving.errors import CudaContextError, IndexRangeError, error_reply
from dlctl.serving.tensors import RawTensors
from dlctl.serving.worker.embedding_index_check import check_embedding_indices
from dlctl.serving.worker.model_spec import ModelSpec
from dlctl.serving.worker.signature import NamedValues, infer_signature
from dlctl.serving.worker.tensor_codec import flatten_output, from_raw, to_raw
from dlctl.serving.worker.text_codec import find_text, text_from_raw, text_to_raw
from dlctl.spec.run.example import TEXT


class ModelRunner:
    """A model on one device, with its weights loaded and checked, that is ready to run batches.

    If the model spec has an `example`, the model is warmed up, which also finds its signature.
    """

    def __init__(
        self,
        model_spec: ModelSpec,
        files: Mapping[str, str],
        weights_source: str,
        device: torch.device,
        batch_limit: int,
    ) -> None:
        model = model_spec.load(files, weights_source)
        self._model, self._device = model.to(device).eval(), device
        check_embedding_indices(self._model)
        self._predict = model_spec.make_predict(device)
        self._is_for_http = model_spec.example is not None
        self.signature: ModelSignature | None = None
        if model_spec.example is not None:
            try:
                with self._checking_cuda_context():
                    self.signature = infer_signature(
                        model,
                        lambda inputs: self._forward(inputs, with_text=True)[1],
                        model_spec.example,
                        batch_limit,
                    )
            except Exception as error:
                raise _warm_up_error(error) from None
        inputs = self.signature["inputs"] if self.signature else []
        self._bfloat16_inputs = {each["key"] for each in inputs if each["dtype"] == "bfloat16"}
        """These inputs arrive as float32, because clients have no bfloat16."""
        outputs = self.signature["outputs"] if self.signature else []
        self._text_outputs = {each["key"] for each in outputs if each["dtype"] == TEXT}

    def run(self, raw_inputs: RawTensors) -> tuple[OutputReply, RawTensors]:
        """Run one batch, and return the reply with its tensors."""
        inputs: NamedValues = {
            name: text_from_raw(raw) if raw.dtype == TEXT else from_raw(raw)
            for name, raw in raw_inputs.items()
        }
        inputs |= {name: inputs[name].bfloat16() for name in self._bfloat16_inputs}
        with self._checking_cuda_context():
            structure, outputs = self._forward(inputs, with_text=bool(self._text_outputs))
            return {"type": "output", "structure": structure}, {
                name: to_raw(value) if torch.is_tensor(value) else text_to_raw(value)
                for name, value in outputs.items()
                if torch.is_tensor(value) or name in self._text_outputs
            }

    @contextlib.contextmanager
    def _checking_cuda_context(self) -> Iterator[None]:
        """Raise CudaContextError if the block broke the CUDA context, whatever else it raised.

        Kernels run asynchronously. Without this check, a kernel's failure would surface in some
        later call, as any kind of error, or only in the next batch.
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

    def _forward(self, inputs: NamedValues, with_text: bool) -> tuple[OutputStructure, NamedValues]:
        kwargs = {
            name: value.to(self._device) if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }
        args = [kwargs.pop(name) for name in inputs if name.isdigit()]
        with torch.no_grad():
            result = self._predict(self._model, args, kwargs)
        outputs: NamedValues = {}
        structure = flatten_output(result, outputs)
        text = find_text(result, outputs) if with_text else {}
        if not (structure or text):
            hint = "give a `predict` that returns tensors"
            raise InferenceError(
                f"the model returned a {type(result).__name__} with no tensor", hint
            )
        for name, tensor in outputs.items():
            if self._is_for_http and tensor.dtype == torch.bfloat16:  # few clients can read it
                outputs[name] = tensor.float()
        return structure, outputs | text


def reply_or_error(work: Callable[[], tuple[Reply, RawTensors]]) -> tuple[Reply, RawTensors]:
    """Return the result of `work`, or an error reply if `work` raises."""
    try:
        return work()
    except BaseException as error:  # even a call to sys.exit() in the model fails only its request
        return error_reply(_as_dlctl_error(error)), {}


def _as_dlctl_error(error: BaseException) -> DlctlError:
    if isinstance(error, DlctlError):
        return error
    described = to_dlctl_error(error, Path.cwd())
    return InferenceError(f"the model raised {described.message}", traceback=described.traceback)


def _warm_up_error(error: Exception) -> DlctlError:
    if isinstance(error, DlctlError) and not isinstance(error, CudaContextError | IndexRangeError):
        return error
    cause = _as_dlctl_error(error)
    return SpecError(
        f"on a synthetic batch with the shapes of `example`, {cause.message}",
        "if it is not called as model(*inputs), name a function with --set predict=FILE.py:NAME",
        "add --update-code if that function was written after the run",
        traceback=cause.traceback,
    )
