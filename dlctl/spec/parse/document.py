"""This module reads a YAML, JSON or TOML file, and finds the line of any key in it."""

from __future__ import annotations

import codecs
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlctl.errors import KeyPath, SettingError, SpecError, did_you_mean, format_key
from dlctl.spec.limits import (
    MAX_BYTES,
    MAX_VALUES,
    SizeCounter,
    too_deep,
    too_large,
    too_long_a_number,
)
from dlctl.spec.parse.markdown import fence_error
from dlctl.spec.parse.toml_reader import line_in_toml, parse_toml
from dlctl.spec.parse.yaml_reader import line_of_key, parse_yaml
from dlctl.spec.units import format_size


@dataclass
class Document:
    """A document is a parsed spec with its source text, so that errors can name a line."""

    name: str
    data: Any
    text: str = ""
    prefix: KeyPath = ()
    """This is the key path of `data` in `text`, when the document is one section of a file."""
    flags: dict[KeyPath, str] = field(default_factory=dict)
    """This maps each overridden key to the command-line flag that set it."""
    is_converted: bool = False
    """If true, `text` is in another tool's format, so lines are found by searching for values."""
    warnings: list[str] = field(default_factory=list)
    """These warn of settings in the text that have no effect."""
    server_task: dict[str, Any] = field(default_factory=dict)
    """This holds the `job_name` and `task_index` from a ServerDef or TF_CONFIG."""

    def where(self, key: KeyPath) -> str:
        """Return the key's file and line, like `run.yaml:14`, or the flag that set the key."""
        for flagged, flag in reversed(self.flags.items()):
            if key and key[: len(flagged)] == flagged:
                return flag
        if self.is_converted:
            line = self._line_of_value(key)
        elif self.name.lower().endswith(".toml"):
            line = line_in_toml(self.text, self.prefix + key)
        else:
            line = line_of_key(self.text, self.name, self.prefix + key)
        return f"{self.name}:{line}" if line else self.name

    def _line_of_value(self, key: KeyPath) -> int | None:
        value = self.data
        for part in key:
            with contextlib.suppress(LookupError, TypeError):
                value = value[part]
        word = value.partition("*")[0] if isinstance(value, str) else str(key[-1] if key else "")
        place = self.text.rfind(word[:100]) if word else -1
        return self.text.count("\n", 0, place) + 1 if place >= 0 else None

    def error(self, key: KeyPath, sentence: str, *hints: str) -> SpecError:
        """Return an error about `key`. `sentence` follows the key's name: `: ...` or ` is ...`."""
        message = f"{format_key(self.prefix + key)}{sentence}".lstrip(": ")
        return SpecError(f"{self.where(key)}: {message}", *hints)

    def locate(self, error: SettingError) -> SpecError:
        return self.error(error.key, f": {error.problem}", *error.hints)

    def section(self, key: str) -> Document:
        flags = {path[1:]: flag for path, flag in self.flags.items() if path[0] == key}
        return Document(self.name, self.data[key], self.text, (*self.prefix, key), flags)


def read_document(path: Path) -> Document:
    return parse_document(read_text(path), path)


def parse_document(text: str, path: Path, suffix: str | None = None) -> Document:
    """Parse by the file's suffix, or by `suffix` for a text that came from no file."""
    if len(text) > MAX_BYTES:
        raise _too_many_bytes(path)
    parsers: dict[str, Callable[[str, str], Any]] = {".json": _parse_json, ".toml": parse_toml}
    parse = parsers.get(suffix or path.suffix.lower(), parse_yaml)
    try:
        data = parse(text, str(path)) if text.strip() else None
    except RecursionError:
        raise too_deep(str(path)) from None
    except SpecError as error:
        raise fence_error(text, str(path)) or error from None
    if data is None or data == {}:
        raise SpecError(f"{path} is empty", "`dlctl init` writes an example to start from")
    return Document(str(path), SizeCounter().copy(data, str(path)), text)


def _parse_json(text: str, name: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                # The YAML reader raises for the same duplicate, and knows its line.
                parse_yaml(text.replace("\t", " "), name)
                raise SpecError(f"{name}: {key} is given twice", "keep one of them")
            mapping[key] = value
        return mapping

    # Counting brackets avoids building a million lists only to refuse them.
    if text.count("[") + text.count("{") > MAX_VALUES // 2:
        raise too_large(name, f"it has more than {MAX_VALUES // 2:,} lists and mappings")
    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        raise SpecError(
            f"{name}:{error.lineno}: not valid JSON: {error.msg}",
            "JSON takes double quotes, and no comments or trailing commas",
        ) from None
    except ValueError:
        raise too_long_a_number(name) from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        siblings = [str(other) for other in path.parent.glob("*.*")]
        hint = did_you_mean(path, siblings) or "check the path"
        raise SpecError(f"{path} does not exist", hint) from None
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}", "name a spec file") from None
    except ValueError:
        raise SpecError(f"{str(path)!r} is not a file's name", "name a spec file") from None
    if len(raw) > MAX_BYTES:
        raise _too_many_bytes(path)
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: not UTF-8 text", "save the file as UTF-8") from None
    if "\0" in text:
        raise SpecError(f"{path} is not UTF-8 text", "save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _too_many_bytes(path: Path) -> SpecError:
    return too_large(str(path), f"a spec may have {format_size(MAX_BYTES)}")
