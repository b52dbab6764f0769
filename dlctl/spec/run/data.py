"""The `data` settings say where a run's examples come from, and how they reach the workers."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from dlctl.errors import did_you_mean
from dlctl.spec.base import Count, Index, InvalidValue, Settings, one_of
from dlctl.spec.run.factory import Factory, Function
from dlctl.spec.run.pretrained import Text

SHARD_SUFFIXES = (".safetensors", ".npz")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_as_list, list[str] | str), Field(min_length=1)]


class DataFiles(Settings):
    """This is the base class of the data sets that are given as files or patterns."""

    paths: Names

    def project_patterns(self) -> list[str]:
        """Return the `paths` that are relative to the project, and not paths on the hosts."""
        return [pattern for pattern in self.paths if not pattern.startswith(("/", "~", "$"))]


class ShardFiles(DataFiles):
    """This is a data set of safetensors or npz files, whose tensors have one row per example."""

    keys: Names | None = None
    """If given, an example is a tuple of these tensors, in this order."""


class TextFiles(DataFiles):
    """This is a data set of text, which a pretrained model's tokenizer turns into examples."""


def _names_text_files(value: Any) -> bool:
    """Return whether the value is a text file or a pattern. A factory has a colon, and is not."""
    if not isinstance(value, str):
        return False
    is_pattern = glob.has_magic(value) and ":" not in value
    name = value.strip().lower()
    is_file = name.endswith(TEXT_SUFFIXES) and not re.search(r":[\w.]+$", name)
    return (is_file or is_pattern) and not name.endswith(SHARD_SUFFIXES)


def matching_files(pattern: str, project: Path) -> list[str]:
    pattern = os.path.expandvars(os.path.expanduser(pattern))
    if os.path.isfile(project / pattern):  # a literal file name may contain [ or *
        return [pattern]
    found = glob.glob(pattern, root_dir=project, recursive=True)
    return sorted(name for name in found if os.path.isfile(project / name))


def _source(value: Any) -> Factory | ShardFiles | TextFiles:
    if isinstance(value, TextFiles):
        return value
    paths = value["paths"] if isinstance(value, dict) and list(value) == ["paths"] else value
    names = _as_list(paths)
    are_text = isinstance(names, list) and names and all(map(_names_text_files, names))
    # Under `paths`, a pattern with no suffix names shard files.
    if are_text and (paths is value or all(n.lower().endswith(TEXT_SUFFIXES) for n in names)):
        return TextFiles(paths=[name.strip() for name in names])
    if isinstance(value, str) and value.lower().endswith((".xlsx", ".xls", ".gz", ".zip")):
        hint = f"save or unpack it as one of {', '.join(TEXT_SUFFIXES)}"
        raise InvalidValue(f"{value} is not a kind of file that dlctl reads", hint)
    if isinstance(value, str) and value.lower().endswith(SHARD_SUFFIXES):
        raise InvalidValue(f"{value} names files, not a function", f'write {{paths: "{value}"}}')
    named = list(value) if isinstance(value, dict) else []
    if not isinstance(value, ShardFiles) and not any(
        did_you_mean(n, ["paths"]) for n in named[:20]
    ):
        return Factory.model_validate(value)
    for name in named:
        if name not in ShardFiles.model_fields:
            hint = did_you_mean(name, ShardFiles.model_fields) or "give paths or a factory"
            raise InvalidValue("is not a setting of shard files", hint, at=[name])
    return ShardFiles.model_validate(value)


Source = Annotated[
    Factory | ShardFiles | TextFiles,
    PlainValidator(_source, Factory | ShardFiles | list[str]),
    PlainSerializer(lambda each: each.paths if isinstance(each, TextFiles) else each.model_dump()),
]
COLUMN_ROLES = ("messages", "system", "user", "assistant", "prompt", "completion", "text", "label")


def _columns(value: Any) -> Any:
    for role in value if isinstance(value, dict) else ():
        if role not in COLUMN_ROLES:
            hint = did_you_mean(role, COLUMN_ROLES) or f"use {', '.join(COLUMN_ROLES)}"
            order = "dlctl's name comes first, and the file's second, like {text: review}"
            raise InvalidValue("is not a column that dlctl reads", hint, order, at=[role])
    return {} if value is None else value


class DataSettings(Settings):
    """This is the `data` section: the data sets, and how they are batched and loaded."""

    train: Source | None = None
    eval: Source | None = None
    collate: Function | None = None
    shuffle: bool = True
    drop_last: bool = False
    prefetch: Index = 2
    loaders: Annotated[Index, Field(le=1024)] = 0
    prebatched: bool = False
    repartition: Annotated[
        Literal["always", "on-resize", "never"], one_of("always", "on-resize", "never")
    ] = "always"
    partition: Annotated[Literal["balanced", "weighted"], one_of("balanced", "weighted")] = (
        "balanced"
    )
    storage: Annotated[Literal["none", "memory", "disk"], one_of("none", "memory", "disk")] = "none"
    delivery: Annotated[Literal["direct", "export"], one_of("direct", "export")] = "direct"
    columns: Annotated[dict[str, Text], BeforeValidator(_columns)] = {}
    max_length: Annotated[Count, Field(ge=2)] | None = None
    pack: bool = False

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> DataSettings:
        if self.loaders and not self.prefetch:
            hint = "raise it, or set data.loaders: 0"
            raise InvalidValue("cannot be 0, as loaders work ahead", hint, at=["prefetch"])
        sources = self.sources().values()
        if self.prebatched and sources and all(isinstance(s, DataFiles) for s in sources):
            kind = "text" if self.has_text else "shard"
            raise InvalidValue(f"has no effect on {kind} files", "remove it", at=["prebatched"])
        for key in ("columns", "max_length", "pack"):
            if getattr(self, key) and sources and not self.has_text:
                hint = "remove it, or name files in data.train, like chats.jsonl"
                raise InvalidValue("has an effect only on text files", hint, at=[key])
        if self.pack and self.collate:
            hint = "remove one of them"
            raise InvalidValue("needs dlctl's own collate function", hint, at=["pack"])
        return self

    @property
    def has_text(self) -> bool:
        return any(isinstance(source, TextFiles) for source in self.sources().values())

    def sources(self) -> dict[str, Factory | ShardFiles | TextFiles]:
        named = {"train": self.train, "eval": self.eval}
        return {which: source for which, source in named.items() if source}
