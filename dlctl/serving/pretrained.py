"""The settings with which a pretrained run is served, and with which its memory is checked."""

from __future__ import annotations

import dataclasses

from dlctl.errors import SpecError
from dlctl.hf.hub import find_model
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.example import TensorSpec
from dlctl.spec.run.factory import Function

_USUAL_TOKENS = 2048


def is_generative(config: RunConfig) -> bool:
    """Return whether an engine serves the run. With its own `predict`, it is an ordinary model."""
    return bool(config.pretrained and not config.pretrained.is_classifier and not config.predict)


def check_flags(config: RunConfig, settings: InferenceSettings) -> None:
    """Refuse the flags that would have no effect on this kind of run."""
    if not is_generative(config):
        if settings.engine != "auto":
            hint = "it is for a run with model.pretrained and the task causal-lm; drop it"
            raise SpecError(f"--engine has no effect on {config.name}", hint)
        return
    if settings.inference_mode != "batched":
        hint = "drop it; --batch-limit 1 generates one answer at a time"
        raise SpecError("--inference-mode has no effect on a language model", hint)


def tokens_per_request(file: RunFile) -> int:
    """Return the tokens of KV cache that an engine gets for each request of a full batch."""
    assert file.config.pretrained
    context = find_model(file.config.pretrained, file.project).context_length()
    wanted = max(_USUAL_TOKENS, file.config.data.max_length or 0)
    return min(wanted, context or wanted)


def as_traced(file: RunFile) -> RunFile:
    """Return the settings that trace the served model, with a full batch at full length."""
    config = file.config
    if not config.pretrained or config.predict:
        return file
    if is_generative(config):
        tokens = TensorSpec(shape=[tokens_per_request(file)], dtype="int64")
        predict = Function.model_validate("dlctl.hf.predict:prefill")
        update = {"example": {"input_ids": tokens}, "predict": predict, "lora": None}
        if config.lora and config.pretrained.dtype == "auto":  # The merged model keeps that dtype.
            config = config.with_pretrained(dtype=_checkpoint_dtype(file))
        return dataclasses.replace(file, config=config.model_copy(update=update))
    if not config.data.max_length:
        return file
    tokens = TensorSpec(shape=[config.data.max_length], dtype="int64")
    example = {"input_ids": tokens, "attention_mask": tokens}
    return dataclasses.replace(file, config=config.model_copy(update={"example": example}))


def _checkpoint_dtype(file: RunFile) -> str:
    assert file.config.pretrained
    return find_model(file.config.pretrained, file.project).published_dtype() or "float32"
