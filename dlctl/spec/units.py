"""This module parses and formats sizes, durations and other numbers."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from dlctl.errors import SpecError
from dlctl.spec.base import InvalidValue

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)
_UNITS = "ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"
_DURATION = re.compile(rf"[0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?\s*({_UNITS})\s*)+")
_DURATION_PART = re.compile(r"([0-9.]+)\s*([a-z]*)")
_SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(value: Any) -> int:
    """Return the bytes in `24GiB` or `24G` (base 1024), `24 GB` (base 1000) or a plain number."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match or not 0 < float(match[1]) < 1e100:
        raise InvalidValue(f"{value} is not a size", "write it like 24GiB or 512MB")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return round(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def parse_size_flag(flag: str, value: int | str) -> int:
    try:
        return max(1, parse_size(value))
    except InvalidValue as problem:
        raise SpecError(f"{flag}: {problem.text}", *problem.hints) from None


def parse_duration(value: Any) -> float:
    """Return the seconds in `90s`, `10 min`, `1h30m` or a plain number."""
    text = str(value).strip().lower()
    parts = _DURATION_PART.findall(text) if _DURATION.fullmatch(text) else []
    seconds = sum(
        float(number) * _SECONDS_IN[unit[:1] if unit != "ms" else unit] for number, unit in parts
    )
    if not 0 < seconds < 1e100:
        raise InvalidValue(f"{value} is not a duration", "write it like 30s, 10m or 2h")
    return seconds


def format_size(size: float) -> str:
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if abs(size) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h {minutes % 60:02d}m"


def format_number(value: float | None) -> str:
    """Return a metric with four digits or more. A run's records have None for NaN and infinity."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


Size = Annotated[int, BeforeValidator(parse_size, int | str)]
