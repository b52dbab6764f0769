"""Validates a document, and turns pydantic's findings into errors with a line and a remedy."""

from __future__ import annotations

import json
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dlctl.errors import KeyPath, SpecError, did_you_mean, format_key, together
from dlctl.spec.base import Problem, Settings
from dlctl.spec.document import Document

Model = TypeVar("Model", bound=Settings)

MAX_ERRORS = 10
_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping of names to values",
    "finite": "a finite number",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping of settings",
    "string": "text",
}


def validate(model: type[Model], document: Document) -> Model:
    try:
        return model.model_validate(document.data)
    except ValidationError as invalid:
        findings = _without_echoes(invalid.errors())[:MAX_ERRORS]
        raise together([_explain(finding, model, document) for finding in findings]) from None


def _without_echoes(findings: list[ErrorDetails]) -> list[ErrorDetails]:
    """A misspelt required key is one mistake, not an unknown key and a missing one."""
    unknown = [finding["loc"] for finding in findings if finding["type"] == "extra_forbidden"]

    def misspelt(key: KeyPath) -> bool:
        return any(o[:-1] == key[:-1] and did_you_mean(o[-1], [str(key[-1])]) for o in unknown)

    return [f for f in findings if not (f["type"] == "missing" and misspelt(f["loc"]))]


def _explain(finding: ErrorDetails, root: type[Settings], document: Document) -> SpecError:
    key = tuple(part for part in finding["loc"] if part != "[key]")
    kind = finding["type"]
    if isinstance(problem := finding.get("ctx", {}).get("error"), Problem):
        return document.error(key + problem.at, f": {problem.text}", *problem.hints)
    if kind in ("extra_forbidden", "invalid_key"):
        return _unknown_key(key, root, document)
    if kind == "missing":
        example = _section_at(root, key[:-1]).model_fields[str(key[-1])].examples
        hint = f"add it, like {key[-1]}: {example[0]}" if example else ""
        return document.error(key, " is required", hint)
    given = json.dumps(finding["input"], default=str, ensure_ascii=False)
    given = given if len(given) <= 60 else f"{given[:57]}..."
    expected = _EXPECTED.get(kind.split("_")[0]) or finding["msg"].replace(
        "Input should be", "a value"
    )
    return document.error(key, f": expected {expected}, not {given}")


def _unknown_key(key: KeyPath, root: type[Settings], document: Document) -> SpecError:
    section, name = _section_at(root, key[:-1]), str(key[-1])
    elsewhere = [format_key(path) for path in _all_keys(root) if path[-1] == name]
    hint = (
        (f"did you mean {elsewhere[0]}?" if len(elsewhere) == 1 else "")
        or did_you_mean(name, section.model_fields)
        or did_you_mean(name, map(format_key, _all_keys(root)))
        or f"the settings here are {', '.join(section.model_fields)}"
    )
    return document.error(key, " is not a setting", hint)


def _section_at(root: type[Settings], key: KeyPath) -> type[Settings]:
    section, skip = root, False
    for part in key:
        field = section.model_fields.get(str(part))
        if skip or field is None:  # a list's index, or a name of the user's choosing
            skip = False
            continue
        section = next(_sections_in(field.annotation), section)
        skip = typing.get_origin(field.annotation) is dict
    return section


def _sections_in(annotation: Any) -> Iterator[type[Settings]]:
    if arguments := typing.get_args(annotation):
        for argument in arguments:
            yield from _sections_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation


def _all_keys(section: type[Settings]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        if next(_sections_in(field.annotation), object) is field.annotation:
            inner = typing.cast(type[Settings], field.annotation)
            yield from ((name, *rest) for rest in _all_keys(inner))
