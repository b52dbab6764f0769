"""This module reads users' YAML within the limits on a spec, and records each key's line.

The values are built here from a parser's events, because the libraries' loaders expand merge
keys (`<<`) with no bound, and cannot be stopped part of the way through a file.
"""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError, YAMLWarning
from ruamel.yaml.nodes import ScalarNode

from dlctl.errors import KeyPath, SpecError
from dlctl.spec.limits import MAX_DEPTH, MAX_TOKENS, MAX_VALUES, too_deep, too_large

LONG_TEXT = 24_000
"""Longer texts go to libyaml. It is much faster, but lacks a little of YAML 1.2's syntax."""
_MOST_RETRIED_CHARACTERS, _MOST_RETRIED_TOKENS = 400_000, 20_000
_FAILURES = (YAMLError, ValueError, LookupError, AssertionError)
_LONGEST_NUMBER = 4300
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?")
_TAG = "tag:yaml.org,2002:"
_MERGE = object()
_STAR_HINT = 'put a value that starts with * in quotes, like "*.attention"'


def parse_yaml(text: str, name: str, *, is_long: bool = False) -> Any:
    """Parse YAML text. An alias shares its anchor's value, so copy the result before changing it.

    `is_long` selects the fast parser for a short text that is one of many.
    """
    return _read(text, name, is_long).root


def line_of_key(text: str, name: str, key: KeyPath) -> int | None:
    """Return the line of `key`, or of its deepest parent that the text has."""
    reader = _read_if_valid(text, name)
    if reader is None:
        return None
    holder, line = reader.root, reader.first_line
    for part in key:
        if isinstance(holder, dict) and part not in holder:
            part = next((each for each in holder if str(each) == str(part)), part)
        if (id(holder), part) not in reader.lines:
            break
        holder, line = holder[part], reader.lines[id(holder), part]
    return line


@functools.lru_cache(maxsize=2)
def _read_if_valid(text: str, name: str) -> _Reader | None:
    try:
        return _read(text, name, False)
    except SpecError:  # JSON has looser limits, and allows tabs
        return None


@functools.lru_cache(maxsize=2)  # each error looks up its line in a run file or its cluster spec
def _read(text: str, name: str, is_long: bool) -> _Reader:
    if not is_long and len(text) <= LONG_TEXT:
        return _read_with_ruamel(text, name, MAX_TOKENS)
    import yaml

    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    try:
        return _Reader(events, name, MAX_TOKENS)
    except yaml.YAMLError as error:
        if not is_long and len(text) <= _MOST_RETRIED_CHARACTERS:  # it may be YAML 1.2, like [::1]
            with contextlib.suppress(SpecError):
                return _read_with_ruamel(text, name, _MOST_RETRIED_TOKENS)
        raise _explain(error, text, name) from None
    except _FAILURES as error:
        raise _explain(error, text, name) from None


def _read_with_ruamel(text: str, name: str, max_tokens: int) -> _Reader:
    try:
        return _Reader(YAML(typ="safe", pure=True).parse(text), name, max_tokens)
    except _FAILURES as error:
        raise _explain(error, text, name) from None


class _Reader:
    """This builds one YAML document from parser events, and records the line of each item."""

    def __init__(self, events: Iterator[Any], name: str, max_tokens: int) -> None:
        self.root: Any = None
        self.first_line: int | None = None
        self.lines: dict[tuple[int, Any], int] = {}
        """The key is the id of a mapping or list, and a key or index in it."""
        self._events, self._name, self._max_tokens = events, name, max_tokens
        self._anchors: dict[str, Any] = {}
        self._containers: list[Any] = []  # kept alive, so that no id is used twice
        self._tokens = self._merged = 0
        self._node = ScalarNode(f"{_TAG}str", "")
        for event in events:
            if type(event).__name__ == "DocumentStartEvent":
                if self.first_line:
                    raise self._invalid(event, "a second document starts", "remove the --- line")
                yaml = YAML(typ="safe", pure=True)
                yaml.version = event.version
                self._resolvers = yaml.resolver.versioned_resolver
                self._constructor = yaml.constructor
                first = next(events)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", YAMLWarning)
                    self.first_line, self.root = _line(first), self._value(first, 0)

    def _value(self, event: Any, depth: int, is_key: bool = False) -> Any:
        self._tokens += 1
        if self._tokens > self._max_tokens:
            raise too_large(self._name, f"YAML may have {self._max_tokens:,} keys and values")
        if depth > MAX_DEPTH:
            raise too_deep(self._name)
        kind = type(event).__name__  # the two parsers have classes of the same names
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise self._invalid(event, f"found undefined alias {event.anchor!r}", _STAR_HINT)
            return self._anchors[event.anchor]
        value: Any
        if kind == "ScalarEvent":
            value = self._scalar(event, is_key)
        else:
            self._containers.append(value := {} if kind == "MappingStartEvent" else [])
        if event.anchor is not None:
            self._anchors[event.anchor] = value
        if kind == "MappingStartEvent":
            self._fill_mapping(value, depth + 1)
        elif kind == "SequenceStartEvent":
            while type(item := next(self._events)).__name__ != "SequenceEndEvent":
                self.lines[id(value), len(value)] = _line(item)
                value.append(self._value(item, depth + 1))
        return value if kind == "ScalarEvent" or not event.tag else self._tagged(value, event)

    def _fill_mapping(self, mapping: dict[Any, Any], depth: int) -> None:
        repeated = None
        while type(event := next(self._events)).__name__ != "MappingEndEvent":
            key = self._value(event, depth, is_key=True)
            if isinstance(key, dict | list):
                hint = "quote the text, or fill in the template if it is one"
                raise self._invalid(event, "a list or mapping is used as a key", hint)
            if key in mapping and (not repeated or key is _MERGE):
                repeated = key, _line(event)
            self.lines[id(mapping), key] = _line(event)
            mapping[key] = self._value(next(self._events), depth)
        # ruamel.yaml accepts a repeated key beside a merge key, so released specs may have one.
        if repeated and (_MERGE not in mapping or repeated[0] is _MERGE):
            shown = "<<" if repeated[0] is _MERGE else repeated[0]
            problem = f"{self._name}:{repeated[1]}: {shown} is given twice"
            raise SpecError(problem, "keep one of them")
        if _MERGE in mapping:
            self._merge_into(mapping)

    def _merge_into(self, mapping: dict[Any, Any]) -> None:
        given, explicit = mapping.pop(_MERGE), dict(mapping)
        mapping.clear()
        for source in reversed(given) if isinstance(given, list) else [given]:
            if not isinstance(source, dict):
                where = f"{self._name}:{self.lines[id(mapping), _MERGE]}"
                raise SpecError(f"{where}: << takes mappings", "write it like <<: *defaults")
            self._merged += len(source) + 1
            if self._merged > MAX_VALUES:
                raise too_large(self._name, f"<< merges more than {MAX_VALUES:,} values")
            mapping.update((key, value) for key, value in source.items() if key is not _MERGE)
        mapping.update(explicit)

    def _scalar(self, event: Any, is_key: bool) -> Any:
        text, tag = event.value, event.tag
        if tag in (None, "!"):
            if not event.implicit[0] or len(text) > _LONGEST_NUMBER:
                return text
            if number := _PLAIN_NUMBER.fullmatch(text):  # a short cut, for long lists
                return float(text) if number[1] else int(text)
            candidates = self._resolvers.get(text[:1], ())
            tag = next((tag for tag, pattern in candidates if pattern.match(text)), None)
            if tag is None:
                return text
        if tag == f"{_TAG}merge":
            return _MERGE if is_key and event.anchor is None else text
        if tag in (f"{_TAG}str", f"{_TAG}timestamp", f"{_TAG}value"):
            return text
        if tag.removeprefix(_TAG) not in ("int", "float", "bool", "null", "binary"):
            raise self._unknown_tag(event)
        if len(text) > _LONGEST_NUMBER and tag != f"{_TAG}binary":
            raise too_large(self._name, f"the number in line {_line(event)} has too many digits")
        self._node.value = text  # making a node would take longer than all the rest
        return self._constructor.yaml_constructors[tag](self._constructor, self._node)

    def _tagged(self, value: Any, event: Any) -> Any:
        """Convert a mapping or list that has an explicit tag."""
        tag, is_list = event.tag.removeprefix(_TAG), isinstance(value, list)
        if tag in ("!", "seq" if is_list else "map"):
            return value
        is_pairs = is_list and all(isinstance(item, dict) and len(item) == 1 for item in value)
        if tag not in ("omap", "pairs") or not is_pairs:
            raise self._unknown_tag(event)
        pairs = [pair for item in value for pair in item.items()]
        converted = dict(pairs) if tag == "omap" else pairs
        if event.anchor is not None:
            self._anchors[event.anchor] = converted
        return converted

    def _unknown_tag(self, event: Any) -> SpecError:
        problem = f"the tag {event.tag.replace(_TAG, '!!')} is not supported"
        return self._invalid(event, problem, "remove it, or put the value in quotes")

    def _invalid(self, event: Any, problem: str, hint: str) -> SpecError:
        return SpecError(f"{self._name}:{_line(event)}: not valid YAML: {problem}", hint)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _explain(error: Exception, text: str, name: str) -> SpecError:
    context, context_mark = getattr(error, "context", None), getattr(error, "context_mark", None)
    if not (mark := getattr(error, "problem_mark", None) or context_mark):
        return SpecError(f"{name}: not valid YAML: {str(error).partition(chr(10))[0]}")
    problem = str(getattr(error, "problem", None) or context)
    if "\\t" in problem or text[mark.index : mark.index + 1] == "\t":
        hint = "indent with spaces, not tabs"
    elif "alias" in f"{context} {problem}":
        hint = _STAR_HINT
    elif context and context_mark:
        hint = f"check the indentation, quotes and brackets from line {context_mark.line + 1}"
    else:
        hint = "check the indentation, and that each key is followed by a colon and a space"
    pasted = text.partition("\xa0")[0].count("\n") + 1 if "\xa0" in text else None
    odd = f"line {pasted} has a no-break space; type a plain one" if pasted else ""
    return SpecError(f"{name}:{mark.line + 1}: not valid YAML: {problem}", odd, hint)
