"""This module expands host ranges, which are written as in Slurm: `gpu[01-04,07]`."""

from __future__ import annotations

import itertools
import math
import re

from dlctl.spec.base import InvalidValue
from dlctl.spec.limits import MAX_NAME_LENGTH, MAX_TASKS

# The brackets of an IPv6 address follow no name.
_RANGE = re.compile(r"(?<=[\w.+\]-])\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_HOST_IN_LIST = re.compile(r"((?:\[[^\[\]]*\]|[^,])*),")


def split_hosts(text: str) -> list[str]:
    """Split a list of hosts at the commas that are not inside a range."""
    return _HOST_IN_LIST.findall(f"{text},")


def expand_range(text: str) -> list[str]:
    """Return each host that the text names, in order. Leading zeros set the numbers' width."""
    if "[" not in text or len(text) > 16 * MAX_NAME_LENGTH:  # the address parser refuses the latter
        return [text]
    pieces = _RANGE.split(text)
    ranges = [[_span(part, text) for part in each.split(",")] for each in pieces[1::2]]
    count = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in ranges)
    if count > MAX_TASKS:
        problem = f"{text[:80]} names {count:,} hosts, and a cluster may have {MAX_TASKS:,} tasks"
        raise InvalidValue(problem, "check the range")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in s for n in numbers] for s in ranges]
    return ["".join(parts) for parts in itertools.product(*choices)]


def _span(part: str, text: str) -> tuple[range, int]:
    if not (span := _SPAN.fullmatch(part.strip())):
        raise InvalidValue(
            f"{text[:80]} has a range that is not numbers", "write it like gpu[01-04,07]"
        )
    first, last = int(span[1]), int(span[2] or span[1])
    if first > last:
        raise InvalidValue(
            f"the range {span[0]} of {text[:80]} is reversed", f"write {span[2]}-{span[1]}"
        )
    return range(first, last + 1), len(span[1])
