"""This module has the settings that run files and scripts share."""

from __future__ import annotations

import functools
import pickle
import re
import unicodedata
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from dlctl.spec.base import Count, InvalidValue, Settings, one_of
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.parse.yaml_io import dump_yaml, load_yaml
from dlctl.spec.run.environment import EnvironmentSettings
from dlctl.spec.run.recovery import RecoverySettings

FORMAT = 1
_MAX_TAGS, _MAX_TAG_LENGTH = 100, 64
Config = TypeVar("Config", bound="LaunchConfig")


def _tag(value: Any) -> str:
    text = str(value).strip()
    if type(value) not in (str, int) or not 0 < len(text) <= _MAX_TAG_LENGTH:
        hint = f"write up to {_MAX_TAG_LENGTH} characters, in quotes if they look like a number"
        raise InvalidValue(f"{value!r} is not a tag", hint)
    return text


def _as_list(value: Any) -> Any:
    return [value] if type(value) in (str, int) else [] if value is None else value


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


class LaunchConfig(Settings):
    """This is the base class of a run file's settings and of a script's."""

    format: Count = FORMAT
    name: str = "run"
    tags: Annotated[
        list[Annotated[str, BeforeValidator(_tag)]],
        BeforeValidator(_as_list),
        AfterValidator(_distinct),
        Field(max_length=_MAX_TAGS),
    ] = []
    track: Annotated[
        list[Annotated[Literal["mlflow", "wandb"], one_of("mlflow", "wandb")]],
        BeforeValidator(_as_list),
        AfterValidator(_distinct),
    ] = []
    cluster: ClusterConfig = Field(
        default_factory=lambda: ClusterConfig(jobs={"worker": {0: "localhost"}})
    )
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)
    environment: EnvironmentSettings = Field(default_factory=EnvironmentSettings)

    @field_validator("cluster", mode="before", json_schema_input_type=ClusterConfig | str)
    @classmethod
    def _allow_path_in_schema(cls, cluster: Any) -> Any:
        """Tell the JSON schema that `cluster` may be a path. The loader has read it by now."""
        return cluster

    @field_validator("format")
    @classmethod
    def _known_format(cls, number: int) -> int:
        if number > FORMAT:
            problem = f"format {number} is not supported by this version of dlctl"
            raise InvalidValue(problem, "upgrade dlctl")
        return number

    @field_validator("name", mode="before")
    @classmethod
    def _usable_in_a_path(cls, name: Any) -> str:
        # macOS stores accents as combining characters, which \w does not match.
        text = unicodedata.normalize("NFKC", str(name)).strip()
        if type(name) not in (str, int) or not re.fullmatch(r"\w[\w. +-]{0,99}", text):
            raise InvalidValue(
                f"{name!r} cannot name a run", "use up to 100 letters, digits, spaces and . _ + -"
            )
        return text

    def to_data(self) -> dict[str, Any]:
        """Return every setting with its value, as a run file writes them."""
        data = self.model_dump() | {"cluster": self.cluster.to_data()}
        last = {key: data.pop(key) for key in ("recovery", "environment", "tags", "track")}
        return data | last

    def to_yaml(self) -> str:
        """Return the form that is stored and sent to tasks. JSON would make integer keys text."""
        return _yaml_of(pickle.dumps(self.to_data()))

    @classmethod
    def from_yaml(cls: type[Config], text: str) -> Config:
        return cls.model_validate(load_yaml(text))


@functools.lru_cache(maxsize=4)
def _yaml_of(pickled_settings: bytes) -> str:
    """Write settings as YAML. That is slow, and a launch asks for the same text several times."""
    return dump_yaml(pickle.loads(pickled_settings))
