"""Loads a pretrained model's config and tokenizer, and refuses a model that cannot do its task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from dlctl.errors import SettingError
from dlctl.hf.hub import KEY, model_folder
from dlctl.spec.parse.document import read_text
from dlctl.spec.run.pretrained import PretrainedModel

DEFAULT_MAX_LENGTH = 2048
_TASK_KEY = ("model", "task")


def auto_class(model: PretrainedModel) -> Any:
    if model.is_classifier:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM


def model_class(model: PretrainedModel, config: Any) -> Any:
    """Return transformers' own class for this model and task, or None if it has none."""
    by_config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if model.is_classifier:
        by_config = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return by_config.get(type(config), None)


def load_config(model: PretrainedModel) -> Any:
    """Return the model's transformers config, as it was published."""
    with explaining_load_errors(model, "config"):
        config = transformers.AutoConfig.from_pretrained(
            model_folder(model), trust_remote_code=model.trust_remote_code
        )
    name = model.pretrained
    if getattr(config, "quantization_config", None):
        hint = "name the model that it was made from, and use lora and sharding to make that fit"
        raise SettingError(KEY, f"{name} is quantized, which dlctl cannot train", hint)
    has_own_code = auto_class(model).__name__ in (getattr(config, "auto_map", None) or {})
    if model.is_classifier and not (has_own_code or model_class(model, config)):
        problem = f"transformers has no classifier for {config.model_type} models, such as {name}"
        raise SettingError(_TASK_KEY, problem, "choose another model")
    is_encoder = any(each.endswith("ForMaskedLM") for each in config.architectures or ())
    is_encoder |= type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_causal = (has_own_code or model_class(model, config)) and not config.is_encoder_decoder
    if not model.is_classifier and (is_encoder or not is_causal):
        raise SettingError(
            _TASK_KEY,
            f"is causal-lm, and {name} ({config.model_type}) is not a causal language model",
            "to classify text with it, set model.task: sequence-classification",
        )
    return config


def load_tokenizer(model: PretrainedModel) -> Any:
    """Return the model's tokenizer, with a padding token and with any `model.chat_template`."""
    with explaining_load_errors(model, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model_folder(model), trust_remote_code=model.trust_remote_code
        )
    # Without its files, transformers makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        hint = "save its tokenizer into the same folder, with tokenizer.save_pretrained"
        raise SettingError(KEY, f"{model.pretrained} has no tokenizer", hint)
    if tokenizer.pad_token is None:  # A new token would need a new row of frozen embeddings.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if model.chat_template:
        tokenizer.chat_template = read_text(Path(model.chat_template))
    return tokenizer


def longest_input(config: Any, tokenizer: Any) -> int | None:
    """Return the most tokens that the model takes, or None if it has no limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin keep two positions for themselves, which only the tokenizer knows.
    return tokenizer.model_max_length if positions - tokenizer.model_max_length == 2 else positions


@contextlib.contextmanager
def explaining_load_errors(model: PretrainedModel, part: str) -> Iterator[None]:
    """Hold this around a call that loads `part` of the model."""
    try:
        with quietly():
            yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error) and not model.trust_remote_code:
            hint = "read that code, and if you trust it, set model.trust_remote_code: true"
            problem = f"{model.pretrained} needs to run code of its own"
            raise SettingError(KEY, problem, hint) from None
        reason = str(error).strip().partition("\n")[0]
        hint = "check that its files are whole, and that transformers is new enough for it"
        problem = f"cannot load the {part} of {model.pretrained}: {reason}"
        raise SettingError(KEY, problem, hint) from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars and load reports, which every worker would print."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
