"""This module reads TOML within the limits on a spec, and finds a key's line in it."""

from __future__ import annotations

import re
import sys
from typing import Any

from dlctl.errors import KeyPath, SpecError
from dlctl.spec.limits import MAX_DEPTH, MAX_TOKENS, too_deep, too_large, too_long_a_number

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Closing quotes are optional, so that an unclosed string is not scanned again and again.
_STRING_OR_COMMENT = re.compile(
    r'''"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"{0,5}|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'''
    r"""|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_DOTTED_TOO_DEEP = re.compile(rf"\.(?:[\w \t-]*\.){{{MAX_DEPTH}}}")
_LONG_NUMBER = re.compile(r"(?<!\w)[0-9]\w{4300}")


def parse_toml(text: str, name: str) -> Any:
    _check_size(text, name)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        where = f"{name}:{line[1]}" if line else name
        raise SpecError(f"{where}: not valid TOML: {error}") from None


def _check_size(text: str, name: str) -> None:
    """Refuse huge input first: tomllib has no limits, and is quadratic in a dotted key's length."""
    too_many = too_large(name, "it has too many lines, keys and values for TOML; JSON takes more")
    if sum(map(text.count, "\n\\\"'")) > 2 * MAX_TOKENS:
        raise too_many
    bare = _STRING_OR_COMMENT.sub("", text)
    # A key or a table takes about three times the work of a list's item.
    if bare.count(",") + 3 * sum(map(bare.count, "=[{.")) > 1.7 * MAX_TOKENS:
        raise too_many
    if _DOTTED_TOO_DEEP.search(bare):
        raise too_deep(name)
    if _LONG_NUMBER.search(bare):
        raise too_long_a_number(name)


def line_in_toml(text: str, key: KeyPath) -> int | None:
    # tomllib keeps no positions: look for each part of the key after the one before.
    position, found = 0, False
    for part in (part for part in key if isinstance(part, str)):
        name = re.compile(
            rf"""(?m)(?:^|[\[{{,.])[ \t]*["']?{re.escape(part)}["']?[ \t]*(?=[=.\]])"""
        )
        if part and part in text and (match := name.search(text, position)):
            position, found = match.end(), True
    return text.count("\n", 0, position) + 1 if found else None
