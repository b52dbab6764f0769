"""This module validates a document, and turns pydantic's errors into ones with line and remedy."""

from __future__ import annotations

import itertools
import json
import typing
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dlctl.errors import KeyPath, SpecError, combine_errors, did_you_mean, format_key
from dlctl.spec.base import InvalidValue, Settings, on_invalid_value
from dlctl.spec.limits import MAX_SETTING_LENGTH, MAX_SETTINGS, too_large
from dlctl.spec.parse.document import Document

Model = TypeVar("Model", bound=Settings)

MAX_ERRORS = 10
_MAX_PROBLEMS = 2000
_MAX_FACTORIES = 20_000
_OTHER_NAMES = {
    **dict.fromkeys(["lr", "learning_rate"], "optimizer.args.lr"),
    "weight_decay": "optimizer.args.weight_decay",
    "num_train_epochs": "training.epochs",
    "max_steps": "training.steps",
    "per_device_train_batch_size": "training.batch_size",
    "gradient_accumulation_steps": "training.accumulate",
}
"""What other tools call some of a run file's settings."""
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
    _check_size(document)
    problems: list[InvalidValue] = []

    def stop_if_many(problem: InvalidValue) -> None:
        problems.append(problem)
        if len(problems) > _MAX_PROBLEMS:
            many = f"{document.name} has more than {_MAX_PROBLEMS:,} mistakes"
            raise SpecError(f"{many}. The first: {problems[0].text}", *problems[0].hints)

    token = on_invalid_value.set(stop_if_many)
    try:
        return model.model_validate(document.data)
    except ValidationError as invalid:
        details = itertools.islice(_drop_duplicates(invalid.errors(include_url=False)), MAX_ERRORS)
        raise combine_errors([_explain(detail, model, document) for detail in details]) from None
    finally:
        on_invalid_value.reset(token)


def check_keys(model: type[Settings], document: Document) -> None:
    """Refuse unknown keys at the top of a document, without looking at any value."""
    unknown = (key for key in document.data if key not in model.model_fields)
    if first := list(itertools.islice(unknown, MAX_ERRORS)):
        raise combine_errors([_unknown_key((str(key),), model, document) for key in first])


def _check_size(document: Document) -> None:
    """Refuse a huge document first, because pydantic keeps going after errors and stores all."""
    count = 0

    def visit(value: Any, key: KeyPath) -> None:
        nonlocal count
        if isinstance(value, str) and len(value) > MAX_SETTING_LENGTH and not _may_be_long(key):
            problem = f": a value may have {MAX_SETTING_LENGTH:,} characters, not {len(value):,}"
            raise document.error(key, problem, "check for a missing quote or line break")
        if not isinstance(value, dict | list) or key == ("jobs",) or _is_arguments(value, key):
            return
        if (count := count + len(value)) > MAX_SETTINGS:
            raise too_large(document.name, f"it has more than {MAX_SETTINGS:,} settings")
        if key in (("hooks",), ("metrics",)) and len(value) > _MAX_FACTORIES:
            raise too_large(document.name, f"it has more than {_MAX_FACTORIES:,} {key[0]}")
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(part, str) and len(part) > MAX_SETTING_LENGTH:
                problem = f": a key has {len(part):,} characters"
                raise document.error(key, problem, "check for a missing quote or line break")
            visit(item, (*key, part))

    visit(document.data, ())


def _may_be_long(key: KeyPath) -> bool:
    return key[-2:-1] == ("variables",) or key[:2] == ("script", "args")


def _is_arguments(value: Any, key: KeyPath) -> bool:
    """Return whether the value is a factory's `args`, which pydantic does not validate."""
    if len(key) < 2 or key[-1] != "args" or not isinstance(value, dict):
        return False
    is_chosen_name = key[-2] in ("hosts", "metrics", "example") and len(key) == 2
    return not is_chosen_name and all(isinstance(name, str) for name in value)


def _drop_duplicates(details: list[ErrorDetails]) -> Iterator[ErrorDetails]:
    """Drop the "missing key" error for a required key that is present but misspelt."""
    unknown = defaultdict(list)
    for detail in details:
        if detail["type"] == "extra_forbidden":
            unknown[detail["loc"][:-1]].append(detail["loc"][-1])

    def misspelt(key: KeyPath) -> bool:
        return any(did_you_mean(name, [str(key[-1])]) for name in unknown[key[:-1]][:100])

    return (f for f in details if not (f["type"] == "missing" and misspelt(f["loc"])))


def _explain(detail: ErrorDetails, root: type[Settings], document: Document) -> SpecError:
    key = tuple(part for part in detail["loc"] if part != "[key]")
    kind = detail["type"]
    if isinstance(problem := detail.get("ctx", {}).get("error"), InvalidValue):
        return document.error(key + problem.at, f": {problem.text}", *problem.hints)
    if kind in ("extra_forbidden", "invalid_key"):
        return _unknown_key(key, root, document)
    if kind == "missing":
        example = _section_at(root, key[:-1]).model_fields[str(key[-1])].examples
        hint = f"add it, like {key[-1]}: {example[0]}" if example else ""
        return document.error(key, " is required", hint)
    given = json.dumps(detail["input"], default=str, ensure_ascii=False)
    given = given if len(given) <= 60 else f"{given[:57]}..."
    expected = _EXPECTED.get(kind.split("_")[0]) or detail["msg"].replace(
        "Input should be", "a value"
    )
    return document.error(key, f": expected {expected}, not {given}")


def _unknown_key(key: KeyPath, root: type[Settings], document: Document) -> SpecError:
    section, name = _section_at(root, key[:-1]), str(key[-1])
    elsewhere = [format_key(path) for path in _all_keys(root) if path[-1] == name]
    if name in _OTHER_NAMES and "optimizer" in root.model_fields:
        elsewhere = [_OTHER_NAMES[name]]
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
        if skip or field is None:  # a list index, or a name that the user chose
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
