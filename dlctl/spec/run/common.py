"""This module has the settings that run files and scripts share."""

from __future__ import annotations

import re
import unicodedata
from typing import Any, TypeVar

from pydantic import Field, field_validator

from dlctl.spec.base import Count, InvalidValue, Settings
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.parse.yaml_io import dump_yaml, load_yaml
from dlctl.spec.run.environment import EnvironmentSettings
from dlctl.spec.run.recovery import RecoverySettings

FORMAT = 1
Config = TypeVar("Config", bound="LaunchConfig")


class LaunchConfig(Settings):
    """This is the base class of a run file's settings and of a script's."""

    format: Count = FORMAT
    name: str = "run"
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
        last = {key: data.pop(key) for key in ("recovery", "environment")}
        return data | last

    def to_yaml(self) -> str:
        """Return the form that is stored and sent to tasks. JSON would make integer keys text."""
        return dump_yaml(self.to_data())

    @classmethod
    def from_yaml(cls: type[Config], text: str) -> Config:
        return cls.model_validate(load_yaml(text))
