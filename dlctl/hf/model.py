"""Builds a pretrained model with transformers, and adds its LoRA adapters with peft."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlctl.errors import SettingError, did_you_mean
from dlctl.hf.hub import KEY, model_folder
from dlctl.hf.loading import auto_class, explaining_load_errors, load_config, load_tokenizer
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.pretrained import ALL_LINEAR, LoraSettings, PretrainedModel


class UnfilledModel(NamedTuple):
    """A model whose parameters take no RAM yet, with the values that they are to get."""

    model: nn.Module
    weights: dict[str, Tensor]
    """The value of each parameter, in the checkpoint's dtype, and mostly mapped from its files."""


def build_pretrained(config: RunConfig) -> nn.Module:
    """Return the model to train, with its pretrained weights."""
    model, new_weights = _load(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(_dtype_of(parameter, model.config.dtype))
    return _prepare(model, config, new_weights)


def build_unfilled(config: RunConfig) -> UnfilledModel:
    """Build the model without reading its weights, so that a worker can read only its own rows."""
    assert config.pretrained
    model, new_weights = _load(config)
    values = {parameter: parameter.data for parameter in model.parameters()}
    copied_by_peft = _layers_trained_whole(model, config.pretrained, new_weights)
    needed_now = {p for name in copied_by_peft for p in model.get_submodule(name).parameters()}
    for parameter, value in values.items():
        dtype = _dtype_of(value, model.config.dtype)
        # Memory that nothing has written to takes no RAM.
        is_needed = parameter in needed_now
        parameter.data = value.to(dtype) if is_needed else torch.empty_like(value, dtype=dtype)
    model = _prepare(model, config, new_weights)
    weights = {name: values.get(each, each.data) for name, each in model.named_parameters()}
    return UnfilledModel(model, weights)


def build_from_config(config: RunConfig) -> nn.Module:
    """Return a model of the right shapes with random weights. It needs no weights files."""
    settings = config.pretrained
    assert settings
    with explaining_load_errors(settings, "layers"):
        model = auto_class(settings).from_config(
            _task_config(settings),
            dtype=_training_dtype(config),
            trust_remote_code=settings.trust_remote_code,
        )
    return _prepare(model, config, new_weights=())


def load_saved(settings: PretrainedModel, folder: Path) -> nn.Module:
    """Load the model/ folder of a run that trained all its weights."""
    with explaining_load_errors(settings, "trained weights"):
        return auto_class(settings).from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code
        )


def _training_dtype(config: RunConfig) -> torch.dtype:
    assert config.pretrained
    if config.pretrained.dtype != "auto":
        return getattr(torch, config.pretrained.dtype)
    return (config.lora and load_config(config.pretrained).dtype) or torch.float32


def _task_config(settings: PretrainedModel) -> Any:
    """Return the model's config, with the labels and the padding token that a classifier needs."""
    config = load_config(settings)
    if settings.is_classifier:
        if settings.labels:
            config.id2label = dict(enumerate(settings.labels))
            config.label2id = {label: index for index, label in enumerate(settings.labels)}
            config.problem_type = "single_label_classification"
        padding = load_tokenizer(settings).pad_token_id
        config.get_text_config().pad_token_id = padding
    return config


def _dtype_of(weight: Tensor, model_dtype: torch.dtype) -> torch.dtype:
    is_widened = model_dtype == torch.float32 and weight.is_floating_point()
    return model_dtype if is_widened else weight.dtype


def _load(config: RunConfig) -> tuple[Any, set[str]]:
    """Return the model, and the names of the weights that its files do not have.

    transformers maps the weights from their files, unless it has to convert them. Widening them to
    float32 is therefore left to the caller.
    """
    settings, dtype = config.pretrained, _training_dtype(config)
    assert settings
    model_config, folder = _task_config(settings), model_folder(settings, with_weights=True)
    model_config.dtype = None  # With this, "auto" means the dtype that the files really have.
    with explaining_load_errors(settings, "weights"):
        model, report = auto_class(settings).from_pretrained(
            folder,
            config=model_config,
            dtype="auto" if dtype == torch.float32 else dtype,
            trust_remote_code=settings.trust_remote_code,
            ignore_mismatched_sizes=True,  # A classifier may have had other labels.
            output_loading_info=True,
        )
    model.config.dtype = model.config.get_text_config().dtype = dtype
    for buffer in model.buffers():
        buffer.data = buffer.data.to(_dtype_of(buffer, dtype))
    new_weights = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    heads = tuple(f"{name}." for name in _head_layers(model)) if settings.is_classifier else ()
    if lacking := sorted(n for n in new_weights if not n.startswith(heads) and "pooler" not in n):
        problem = f"the weights of {settings.pretrained} do not fit its config: {lacking[0]}"
        raise SettingError(KEY, problem, "check model.task, or download the model again")
    return model, new_weights


def _head_layers(model: Any) -> dict[str, nn.Module]:
    """Return the layers with weights that the task's class adds to the base model."""
    children = model.named_children()
    return {n: m for n, m in children if m is not model.base_model and list(m.parameters())}


def _prepare(model: Any, config: RunConfig, new_weights: Collection[str]) -> nn.Module:
    assert config.pretrained
    if not config.pretrained.is_classifier:
        model.config.get_text_config().use_cache = False  # Only generation needs the KV cache.
    if not config.lora:
        return model.train()
    whole = _layers_trained_whole(model, config.pretrained, new_weights)
    return _add_adapters(model, config.lora, whole).train()


def _layers_trained_whole(
    model: Any, settings: PretrainedModel, new_weights: Collection[str]
) -> list[str]:
    """Return a classifier's head, and any other layer with new weights. LoRA cannot freeze them."""
    if not settings.is_classifier:
        return []
    heads, others = list(_head_layers(model)), {name.rpartition(".")[0] for name in new_weights}
    return heads + sorted(name for name in others if name.partition(".")[0] not in heads)


def _add_adapters(model: Any, lora: LoraSettings, whole_layers: list[str]) -> nn.Module:
    import peft
    from transformers.pytorch_utils import Conv1D

    key = ("lora", "targets")
    names = [name for name, layer in model.named_modules() if list(layer.parameters(False))]
    for target in () if lora.targets == ALL_LINEAR else lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            hint = did_you_mean(target, kinds) or f"it has {', '.join(kinds[:20])}"
            raise SettingError(key, f"the model has no layer named {target}", hint)
    settings = peft.LoraConfig(
        task_type="SEQ_CLS" if whole_layers else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
        modules_to_save=whole_layers or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    try:
        adapted = peft.get_peft_model(model, settings)
    except ValueError as error:
        reason = " ".join(str(error).split())[:200]
        raise SettingError(key, f"peft refuses them: {reason}", "name linear layers") from None
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data = parameter.data.float()  # Small updates would be lost in half precision.
    for layer in (each for each in adapted.modules() if hasattr(each, "original_module")):
        layer.register_forward_pre_hook(_inputs_in_float32)
    return adapted


def _inputs_in_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Cast the inputs of a layer that is trained whole, as the model below may not be float32."""
    return tuple(each.float() for each in inputs)
