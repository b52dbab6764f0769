"""This module writes YAML, and reads back what dlctl wrote. yaml_reader reads users' files."""

from __future__ import annotations

import io
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLWarning


class _Constructor(SafeConstructor):
    """This constructor leaves dates as text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", YAMLWarning)
        return yaml.load(text)


def dump_yaml(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 16
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()
