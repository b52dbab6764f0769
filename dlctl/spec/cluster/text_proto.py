"""This module reads and writes TensorFlow's ClusterDef and ServerDef in text protobuf."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any

from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    text_format,
)

from dlctl.errors import SpecError
from dlctl.spec.limits import MAX_SETTING_LENGTH, MAX_TOKENS, too_large

# Tasks are a repeated field, because a protobuf map would hide a task index that is given twice.
_MESSAGES = {
    "Task": [("key", "int32"), ("value", "string")],
    "Job": [("name", "string"), ("tasks", "*Task")],
    "Cluster": [("job", "*Job")],
    "Server": [
        *(("cluster", "Cluster"), ("job", "*Job"), ("job_name", "string")),
        *(("task_index", "int32"), ("protocol", "string"), ("port", "int32"), ("replica", "int32")),
    ],
}
_IGNORED_BLOCKS = {"default_session_config", "cluster_device_filters"}
_PUNCTUATION = set("{}<>:\n")
# Closing quotes are optional, so that an unclosed string is not scanned again and again.
_TOKEN = re.compile(
    r"""#[^\n]*|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?|[\w.+-]+|\S|\n"""
)
_MAX_TOKENS = 320_000  # a task takes 10 to 15, with its line ends


def parse_text_proto(text: str, name: str) -> dict[str, Any]:
    tokens, ignored = _drop_ignored_blocks(_tokens(text, name), name)
    try:
        message = text_format.Parse(_join(tokens), _server_class()())
    except text_format.ParseError as error:
        where = f"{name}:{error.GetLine()}" if error.GetLine() else name
        problem = re.sub(r"^\d+:\d+ : |dlctl\.", "", str(error))
        hint = 'write it like job { name: "worker" tasks { key: 1 value: "gpu1:2222" } }'
        raise SpecError(f"{where}: not a ClusterDef or ServerDef: {problem}", hint) from None
    data = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return data | dict.fromkeys(ignored, True)


def format_text_proto(data: dict[str, Any]) -> str:
    return text_format.MessageToString(json_format.ParseDict(data, _server_class()()))


def _tokens(text: str, name: str) -> list[str]:
    """Return the text's tokens and line ends, without its comments."""
    too_many = too_large(name, "it has too many tokens for text protobuf; JSON takes more")
    if text.count("\\") > MAX_TOKENS:
        raise too_many
    found = [match[0] for match in itertools.islice(_TOKEN.finditer(text), _MAX_TOKENS + 1)]
    tokens = [token for token in found if token[0] != "#"]
    if max(map(len, tokens), default=0) > MAX_SETTING_LENGTH:
        raise too_large(name, f"a value may have {MAX_SETTING_LENGTH:,} characters")
    if len(found) > _MAX_TOKENS:
        raise too_many
    return tokens


def _drop_ignored_blocks(tokens: list[str], name: str) -> tuple[list[str], list[str]]:
    """Return the tokens outside the blocks that dlctl ignores, and the names of those blocks."""
    if _IGNORED_BLOCKS.isdisjoint(tokens):
        return tokens, []
    kept: list[str] = []
    ignored, depth, is_skipping, has_skipped = [], 0, False, False
    for token in tokens:
        if token in _IGNORED_BLOCKS and not depth:
            ignored.append(token)
            is_skipping = True
        depth += (token in ("{", "<")) - (token in ("}", ">"))
        if token == "\n" or not (is_skipping or (has_skipped and token in (",", ";"))):
            kept.append(token)
        has_skipped = is_skipping and not depth and token in ("}", ">")
        is_skipping = is_skipping and not has_skipped
    if is_skipping:
        raise SpecError(f"{name}: {ignored[-1]} is not a whole block", "close it with }")
    return kept, ignored


def _join(tokens: list[str]) -> str:
    """Join the tokens with no spaces around punctuation, as protobuf is slow to skip a space."""
    return "".join(
        token if token in _PUNCTUATION or after in _PUNCTUATION else f"{token} "
        for token, after in itertools.pairwise([*tokens, "\n"])
    )


@functools.cache
def _server_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="dlctl.proto", package="dlctl", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields, 1):
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".dlctl.{kind.lstrip('*')}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("dlctl.Server"))
