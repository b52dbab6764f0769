"""The settings for fine-tuning a Hugging Face model: `model.pretrained` and `lora`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from dlctl.errors import did_you_mean
from dlctl.spec.base import Count, InvalidValue, Number, Positive, Settings, one_of
from dlctl.spec.run.factory import Factory

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
ALL_LINEAR = "all-linear"
_HUB_PAGE = re.compile(r"^https?://(?:www\.)?(?:huggingface|hf)\.co/([^/]+/[^/]+)/?$")
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ADAM = ("torch.optim:AdamW", "torch.optim:Adam")


def _name_or_folder(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        hint = "like HuggingFaceTB/SmolLM2-135M-Instruct"
        raise InvalidValue("expected a model's name on the Hub, or a folder", hint)
    return _HUB_PAGE.sub(r"\1", value.strip())


def _as_text(value: Any) -> Any:
    """YAML reads a label such as 1 or true, and a commit that has only digits, as other types."""
    return str(value).lower() if isinstance(value, int) else value


Text = Annotated[str, BeforeValidator(_as_text, str | int), Field(min_length=1)]


class PretrainedModel(Settings):
    """This is a `model` section that names a transformers model, on the Hub or in a folder."""

    pretrained: Annotated[str, BeforeValidator(_name_or_folder)] = Field(
        examples=["HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    task: Annotated[
        Literal["causal-lm", "sequence-classification"],
        one_of("causal-lm", "sequence-classification"),
    ] = "causal-lm"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        one_of(*_DTYPES),
        BeforeValidator(lambda value: _DTYPE_ALIASES.get(str(value).lower(), value), str),
    ] = "auto"
    revision: Text | None = None
    """A run records the commit here or, for a folder, a fingerprint of its files."""
    labels: list[Text] | None = None
    """A classifier's label names, in the order of its outputs. A run records its data's here."""
    chat_template: Text | None = None
    """A Jinja file in the project, which replaces the model's own chat template."""
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> PretrainedModel:
        if self.labels is not None and not self.is_classifier:
            hint = "set model.task: sequence-classification, or remove it"
            raise InvalidValue("has no effect on a language model", hint, at=["labels"])
        if self.chat_template and self.is_classifier:
            raise InvalidValue("has no effect on a classifier", "remove it", at=["chat_template"])
        names = [label.casefold() for label in self.labels or ()]
        if self.labels is not None and not 2 <= len(names) == len(set(names)):
            hint = "like [negative, positive]"
            raise InvalidValue("expected two or more different names", hint, at=["labels"])
        return self

    @property
    def is_classifier(self) -> bool:
        return self.task == "sequence-classification"

    def folder(self, project: Path) -> Path | None:
        """Return the folder that `pretrained` names, or None if there is no such folder."""
        path = project / os.path.expanduser(self.pretrained)
        return Path(os.path.abspath(path)) if os.path.isdir(path) else None


def _model(value: Any) -> Factory | PretrainedModel:
    if (
        isinstance(value, str)
        and "/" in value
        and HUB_NAME.fullmatch(value)
        and value[-3:] != ".py"
    ):
        hint = f"for a model on the Hub, write {{pretrained: {value}}}"
        raise InvalidValue(f"{value} does not name a function or class", hint)
    named, fields = list(value) if isinstance(value, dict) else [], PretrainedModel.model_fields
    if not isinstance(value, PretrainedModel) and not any(
        did_you_mean(name, ["pretrained"]) for name in named[:20]
    ):
        return Factory.model_validate(value)
    for name in (name for name in named if name not in fields):
        if name in Factory.model_fields:
            hint = "give either pretrained, or a factory with its args"
            raise InvalidValue("does not go with pretrained", hint, at=[name])
        hint = did_you_mean(name, fields) or f"those are {', '.join(fields)}"
        raise InvalidValue("is not a setting of a pretrained model", hint, at=[name])
    return PretrainedModel.model_validate(value)


Model = Annotated[
    Factory | PretrainedModel,
    PlainValidator(_model, Factory | PretrainedModel),
    PlainSerializer(lambda each: each.model_dump()),
]


def _targets(value: Any) -> str | list[str]:
    if isinstance(value, str) and value.strip().lower().replace("_", "-") == ALL_LINEAR:
        return ALL_LINEAR
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(names, list) and names and all(isinstance(each, str) for each in names):
        return names
    raise InvalidValue("expected all-linear, or the names of layers", "like [q_proj, v_proj]")


class LoraSettings(Settings):
    """This is the `lora` section. The model's weights are frozen, and low-rank adapters train."""

    rank: Annotated[Count, Field(le=4096)] = 8
    alpha: Positive = 16
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0
    targets: Annotated[str | list[str], PlainValidator(_targets, str | list[str])] = ALL_LINEAR

    @model_validator(mode="before")
    @classmethod
    def _name_our_settings(cls, value: Any) -> Any:
        """peft's own names are too unlike ours for the usual suggestion to find them."""
        ours = {"r": "rank", "target_modules": "targets"}
        for name in ours.keys() & value if isinstance(value, dict) else ():
            raise InvalidValue("is not a setting", f"did you mean {ours[name]}?", at=[name])
        return {} if value is True else value


def with_fine_tuning_defaults(run: dict[str, Any]) -> dict[str, Any]:
    """Fill in defaults that suit a pretrained model. The usual learning rate would ruin one."""
    training, optimizer = run.get("training") or {}, run.get("optimizer") or {}
    if isinstance(training, dict):
        length = {} if training.get("steps") else {"epochs": 3}
        run = run | {"training": {"batch_size": 8, **length, **training}}
    if isinstance(checkpoint := run.get("checkpoint") or {}, dict):
        run = run | {"checkpoint": {"keep": 2, **checkpoint}}
    if isinstance(optimizer, str):
        optimizer = {"factory": optimizer}
    if isinstance(optimizer, dict) and optimizer.get("factory", _ADAM[0]) in _ADAM:
        rate, args = 5e-5 if run.get("lora") is None else 1e-3, optimizer.get("args") or {}
        if isinstance(args, dict):
            run = run | {"optimizer": optimizer | {"args": {"lr": rate, **args}}}
    return run
