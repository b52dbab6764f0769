"""This module applies `--set KEY=VALUE` to a document, before the document is validated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dlctl.errors import SpecError, format_key
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.limits import MAX_DEPTH, MAX_SETTING_LENGTH, SizeCounter, check_aliases, too_deep
from dlctl.spec.parse.document import Document
from dlctl.spec.parse.yaml_reader import LONG_TEXT, parse_yaml

_MAX_OVERRIDES = 2000
_MAX_CHARACTERS = 250_000


@dataclass(frozen=True)
class Override:
    """An override is one setting given on the command line."""

    key: tuple[str, ...]
    value: Any
    flag: str
    """This is the flag as the user typed it, for error messages."""


def parse_overrides(
    given: Iterable[str] | Mapping[str, Any], option: str = "--set"
) -> list[Override]:
    """Parse `KEY=VALUE` strings, or a mapping of dotted keys to values."""
    if isinstance(given, Mapping):
        return [Override(_split(key), value, f"--set {key}") for key, value in given.items()]
    texts, overrides = list(given), []
    if len(texts) > _MAX_OVERRIDES or sum(map(len, texts)) > _MAX_CHARACTERS:
        limit = f"{_MAX_OVERRIDES:,} times, with {_MAX_CHARACTERS:,} characters in all"
        raise SpecError(f"--set may be given {limit}", "move the settings into the run file")
    is_long = sum(len(text.partition("=")[2]) for text in texts) > LONG_TEXT
    for text in texts:
        key, equals, value = text.partition("=")
        flag = f"{option} {text}"
        if not equals:
            raise SpecError(f"{flag} has no value", "write it like --set training.epochs=3")
        overrides.append(Override(_split(key.strip(), option), _value(value, flag, is_long), flag))
    check_aliases([each.value for each in overrides], sum(map(len, texts)), "--set")
    return overrides


def _value(text: str, flag: str, is_long: bool) -> Any:
    try:
        return parse_yaml(text, flag, is_long=is_long)
    except SpecError as error:
        problem = error.message.removeprefix(flag).lstrip(":0123456789 ")
        raise SpecError(
            f"{flag}: {problem}", "the value is read as YAML: quote it if it is text"
        ) from None


def _split(key: str, option: str = "--set") -> tuple[str, ...]:
    parts = key.split(".")
    if len(parts) > MAX_DEPTH:
        raise too_deep(f"{option} {key}")
    if not all(parts) or len(key) > MAX_SETTING_LENGTH:
        raise SpecError(f"{option} {key}: not a key", f"write it like {option} training.epochs=3")
    # Layer patterns and host names contain dots, which do not separate keys.
    if parts[:2] == ["cache", "layers"] and parts[2:]:
        return ("cache", "layers", ".".join(parts[2:]).strip("\"'"))
    if parts[:2] == ["cluster", "hosts"]:
        for end in range(3, len(parts)):
            if parts[end] in HostSettings.model_fields:
                return ("cluster", "hosts", ".".join(parts[2:end]), *parts[end:])
    return tuple(parts)


def apply_overrides(document: Document, overrides: Iterable[Override]) -> None:
    expansion = SizeCounter()
    for override in overrides:
        _apply(document, override, expansion)


def _apply(document: Document, override: Override, expansion: SizeCounter) -> None:
    parent: Any = document.data
    path: list[str | int] = []
    for depth, part in enumerate(override.key):
        slot: Any = _slot(parent, part, override, path)
        path.append(slot)
        present = parent[slot] if isinstance(parent, list) else parent.get(slot)
        if depth == len(override.key) - 1:
            parent[slot] = expansion.copy(override.value, override.flag, depth + 1)
            document.flags[tuple(path)] = override.flag
        elif present is None:
            parent[slot] = {}
            document.flags[tuple(path)] = override.flag
        elif isinstance(present, str) and override.key[depth + 1] in (
            "factory",
            "args",
            "interval",
        ):
            parent[slot] = {"factory": present}
        parent = parent[slot]


def _slot(parent: Any, part: str, override: Override, path: list[str | int]) -> str | int:
    if isinstance(parent, dict):
        return int(part) if part.isdecimal() and int(part) in parent else part
    name = format_key(path) or "the file"
    if not isinstance(parent, list):
        raise SpecError(f"{override.flag}: {name} has no parts", f"set {name} as a whole")
    if not part.isdecimal() or int(part) >= len(parent):
        raise SpecError(
            f"{override.flag}: {name} is a list of {len(parent)}",
            "name an item by its number, from 0, or set the whole list",
        )
    return int(part)
