"""This module reads the settings that a run folder has stored."""

from __future__ import annotations

from ruamel.yaml import YAMLError

from dlctl.errors import SpecError
from dlctl.spec.parse.yaml_io import load_yaml
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig, ScriptConfig


def parse_stored_config(text: str) -> AnyConfig:
    try:
        data = load_yaml(text)
        return (ScriptConfig if "script" in data else RunConfig).model_validate(data)
    except (ValueError, TypeError, YAMLError):
        hint = "`dlctl train --resume RUN --dry-run` names the line"
        raise SpecError("the run folder's run.yaml is damaged", hint) from None
