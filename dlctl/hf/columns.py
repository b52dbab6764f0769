"""Turns a row of a data file into a chat, a prompt with its completion, or a labelled text."""

from __future__ import annotations

import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from dlctl.errors import SettingError, did_you_mean
from dlctl.hf.rows import Row, RowError

Message = dict[str, Any]

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "label": ("label", "labels"),
}
_LANGUAGE_MODEL_LAYOUTS = (
    ("messages",),
    ("prompt", "completion"),
    ("user", "assistant"),
    ("text",),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_TURN_HINT = 'write each turn like {"role": "user", "content": "..."}'
_KEY = ("data", "columns")


class Chat(NamedTuple):
    """A conversation. The assistant's turns are trained, from the turn `first_trained` on."""

    messages: list[Message]
    first_trained: int = 0
    tools: list[Any] | None = None


class Completion(NamedTuple):
    """A text that is trained, after a prompt that is not. Plain text has an empty prompt."""

    prompt: str
    completion: str


class LabelledText(NamedTuple):
    """A classifier's example."""

    text: str
    label: str


class ColumnReader:
    """Reads examples from rows. `columns` is `data.columns`, and other columns are found by name.

    A column's name matches in any letter case.
    """

    def __init__(self, columns: Mapping[str, str], is_classifier: bool) -> None:
        self._columns, self._is_classifier = columns, is_classifier
        layouts = (("text", "label"),) if is_classifier else _LANGUAGE_MODEL_LAYOUTS
        named = set(columns) - {"system"}
        self._layouts = [layout for layout in layouts if named <= set(layout)]
        if "system" in columns:
            self._layouts = [layout for layout in self._layouts if "user" in layout]
        if not self._layouts:
            choices = "; ".join(" and ".join(layout) for layout in layouts)
            hint = "to train on labels, set model.task: sequence-classification"
            raise SettingError(
                _KEY,
                f"{' and '.join(columns)} cannot be used together here",
                f"name one of: {choices}",
                hint if "label" in columns and not is_classifier else "",
            )

    def read(self, row: Row) -> Chat | Completion | LabelledText:
        values = {str(name).strip().casefold(): value for name, value in row.values.items()}
        found = {
            role: values[name]
            for role in {"system", *(role for layout in self._layouts for role in layout)}
            for name in reversed(self._names_of(role))
            if name in values
        }
        present = [layout for layout in self._layouts if found.keys() >= set(layout)]
        if not present or ("system" in self._columns and "system" not in found):
            raise self._missing_column_error(row, found)
        # Parquet gives every row all columns, and fills those that it lacks with nulls.
        filled = (layout for layout in present if all(found[role] is not None for role in layout))
        layout, where = next(filled, present[0]), row.where

        def text(role: str) -> str:
            return _text(where, self._columns.get(role, role), found[role])

        if self._is_classifier:
            return LabelledText(text("text").strip(), _label(where, found["label"]))
        if layout == ("text",):
            if not self._columns and values.keys() & _USUAL_NAMES["label"]:
                raise RowError(
                    where,
                    "has a label, which a language model would ignore",
                    "to train a classifier, set model.task: sequence-classification",
                    "to train on the text alone, set data.columns: {text: text}",
                )
            return Completion("", text("text"))
        if layout == ("messages",):
            tools = _parsed(values.get("tools")) or None
            if not isinstance(tools, list | None):
                raise RowError(where, "tools is not a list", "give a list of JSON schemas")
            return _chat(where, Chat(_messages(where, found["messages"]), 0, tools))
        if layout == ("user", "assistant"):
            roles = ["system"] * bool(found.get("system")) + ["user", "assistant"]
            return Chat([{"role": role, "content": text(role)} for role in roles])
        if _is_turns(_parsed(found["prompt"])) or isinstance(found["prompt"], list):
            prompt, answer = _messages(where, found["prompt"]), found["completion"]
            answer = _parsed(answer) if _is_turns(_parsed(answer)) else answer
            answer = [{"role": "assistant", "content": answer}] if type(answer) is str else answer
            return _chat(where, Chat(prompt + _messages(where, answer), len(prompt)))
        return Completion(text("prompt") if found["prompt"] else "", text("completion"))

    def _names_of(self, role: str) -> tuple[str, ...]:
        if role in self._columns:
            return (self._columns[role].strip().casefold(),)
        return _USUAL_NAMES.get(role, (role,))

    def _missing_column_error(self, row: Row, found: Mapping[str, Any]) -> RowError:
        names = [str(name) for name in row.values if name]
        has = f"it has {', '.join(names[:12]) or 'no columns'}"
        if absent := [name for role, name in self._columns.items() if role not in found]:
            hint = did_you_mean(absent[0], names) or "correct data.columns"
            return RowError(row.where, f"has no column {absent[0]}; {has}", hint)
        nearest = max(self._layouts, key=lambda layout: len(found.keys() & layout))
        lacking = [role for role in nearest if role not in found]
        if not found and not self._is_classifier:
            lacking, nearest = ["messages, prompt and completion, or text"], ("user", "assistant")
        used = {name for role in found for name in self._names_of(role)}
        unused = iter([name for name in names if name.strip().casefold() not in used])
        pairs = (f"{role}: {next(unused, 'NAME')}" for role in nearest if role not in found)
        hint = f"name the columns to use, like data.columns: {{{', '.join(pairs)}}}"
        return RowError(row.where, f"has no column {' or '.join(lacking)}; {has}", hint)


def _text(where: str, column: str, value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise RowError(where, f"{column} is a {type(value).__name__}, not text", "give a string")
    if value is None or value != value or not str(value).strip():  # pandas writes a gap as NaN.
        raise RowError(where, f"{column} is empty", "fill it in, or remove the row")
    return _clean(where, str(value))


def _clean(where: str, text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        hint = "the text was probably cut in the middle of an emoji; remove that \\u escape"
        raise RowError(where, "has half of a Unicode character", hint)
    return text.replace("\r\n", "\n")


def _label(where: str, value: Any) -> str:
    """Return a label as text, so that 1, 1.0 and "1" are the same, as are true and "True"."""
    if isinstance(value, list):
        raise RowError(where, "has a list of labels", "give each text exactly one label")
    text = unicodedata.normalize("NFKC", _text(where, "the label", value)).strip()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", text):
        return text
    if (number := float(text)) != math.floor(number):
        hint = "dlctl trains classifiers, and not regression; round the scores into classes"
        raise RowError(where, f"the label {text} is not a class", hint)
    return str(int(number))


def _parsed(value: Any) -> Any:
    """Parse a value if it is JSON text, which is how a table holds a nested value."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _is_turns(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_list and any(str(key).casefold() in ("role", "from") for key in value[0])


def _messages(where: str, value: Any) -> list[Message]:
    turns = _parsed(value)
    if not (isinstance(turns, list) and turns and all(isinstance(each, dict) for each in turns)):
        raise RowError(where, "the chat is not a list of turns", _TURN_HINT)
    return [_message(where, number, turn) for number, turn in enumerate(turns, 1)]


def _message(where: str, number: int, turn: Message) -> Message:
    fields = {str(key).casefold(): value for key, value in turn.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
    role, content = _ROLES.get(role, role), fields.pop("content", fields.pop("value", None))
    if role not in _KNOWN_ROLES:
        problem = f"turn {number} has the role {role}" if role else f"turn {number} has no role"
        hint = did_you_mean(role, _KNOWN_ROLES) or f"the roles are {', '.join(_KNOWN_ROLES)}"
        raise RowError(where, problem, hint, _TURN_HINT)
    if isinstance(content, list):  # OpenAI's format allows a list of parts.
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise RowError(where, f"turn {number} has a part that is not text", "remove it")
        content = "".join(map(str, parts))
    if fields.get("tool_calls") or (role != "assistant" and isinstance(content, str)):
        return {"role": role, "content": _clean(where, str(content or "")), **fields}
    return {
        "role": role,
        "content": _text(where, f"the content of turn {number}", content),
        **fields,
    }


def is_trained(message: Message) -> bool:
    """Return whether a turn is in the loss. OpenAI's format leaves one out with `"weight": 0`."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _chat(where: str, chat: Chat) -> Chat:
    if not any(map(is_trained, chat.messages[chat.first_trained :])):
        hint = "add the assistant's answer, or remove the row"
        raise RowError(where, "has no token to learn, as it has no assistant turn", hint)
    return chat
