"""The `data` settings say where a run's examples come from, and how they reach the workers."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from dlctl.errors import did_you_mean
from dlctl.spec.base import Index, InvalidValue, Settings, one_of
from dlctl.spec.run.factory import Factory, Function

SHARD_SUFFIXES = (".safetensors", ".npz")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_as_list, list[str] | str), Field(min_length=1)]


class ShardFiles(Settings):
    """This is a data set of safetensors or npz files, whose tensors have one row per example."""

    paths: Names
    keys: Names | None = None
    """If given, an example is a tuple of these tensors, in this order."""

    def project_patterns(self) -> list[str]:
        """Return the `paths` that are relative to the project, and not paths on the hosts."""
        return [pattern for pattern in self.paths if not pattern.startswith(("/", "~", "$"))]


def matching_files(pattern: str, project: Path) -> list[str]:
    pattern = os.path.expandvars(os.path.expanduser(pattern))
    if os.path.isfile(project / pattern):  # a literal file name may contain [ or *
        return [pattern]
    found = glob.glob(pattern, root_dir=project, recursive=True)
    return sorted(name for name in found if os.path.isfile(project / name))


def _source(value: Any) -> Factory | ShardFiles:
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
    Factory | ShardFiles,
    PlainValidator(_source, Factory | ShardFiles),
    PlainSerializer(lambda each: each.model_dump()),
]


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

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> DataSettings:
        if self.loaders and not self.prefetch:
            hint = "raise it, or set data.loaders: 0"
            raise InvalidValue("cannot be 0, as loaders work ahead", hint, at=["prefetch"])
        sources = self.sources().values()
        if self.prebatched and sources and all(isinstance(s, ShardFiles) for s in sources):
            raise InvalidValue("has no effect on shard files", "remove it", at=["prebatched"])
        return self

    def sources(self) -> dict[str, Factory | ShardFiles]:
        named = {"train": self.train, "eval": self.eval}
        return {which: source for which, source in named.items() if source}
