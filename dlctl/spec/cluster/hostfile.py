"""This module reads an MPI or DeepSpeed hostfile as a cluster spec."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from dlctl.errors import SpecError, did_you_mean
from dlctl.spec.limits import MAX_SETTING_LENGTH, MAX_TASKS, too_large

_CONTENT = re.compile(r"(?m)^[^\S\n]*([^#\s][^#\n]*)")
_HOST = r"(?:[^\s={}\"',]|(?<=[0-9]),(?=[0-9,-]{1,999}\]))*[^\s={}\"',:]"  # commas only in a range
_LINE = re.compile(rf"({_HOST})((?:\s+[\w-]+\s*=\s*\S+)*)")
_OPTION = re.compile(r"([\w-]+)\s*=\s*(\S+)")
_MPICH = re.compile(r"([^:]+):([0-9]{1,3})")  # MPICH's host:slots; a port has more digits
_OPTIONS = ("slots", "max_slots", "port", "username")


def is_hostfile(text: str) -> bool:
    lines = (line for _, line in itertools.islice(_lines(text), MAX_TASKS))
    if not (first := next(lines, "")):
        return False
    if re.match(r"[^\s:]+\s+(max.)?slots\s*=", first, re.IGNORECASE):
        return True
    return all(map(_parse_line, itertools.chain([first], lines)))


def parse_hostfile(text: str, name: str) -> dict[str, Any]:
    """Return a cluster spec with one worker for each slot in the hostfile."""
    workers: list[str] = []
    hosts: dict[str, dict[str, str]] = {}
    for count, (number, line) in enumerate(_lines(text)):
        if count == MAX_TASKS:
            raise too_large(name, f"a hostfile may list {MAX_TASKS:,} hosts")
        where = f"{name}:{number}"
        if not (found := _parse_line(line)):
            raise SpecError(f"{where}: not a hostfile's line", "write it like gpu1 slots=4")
        host, options = found[1], _options(found[2], where)
        if short := _MPICH.fullmatch(host):
            host, options = short[1], {"slots": short[2]} | options
        slots = options.get("slots", options.get("max_slots", "1"))
        if not re.fullmatch(r"[0-9]{1,9}", slots):
            raise SpecError(f"{where}: slots={slots} is not a count", "write it like slots=4")
        workers += [f"{host}*{int(slots)}"] if int(slots) else []
        for option, setting in ("port", "ssh_port"), ("username", "user"):
            if option in options and int(slots):
                hosts.setdefault(host.rpartition("@")[2], {})[setting] = options[option]
    return {"jobs": {"worker": workers}, "hosts": hosts}


def _parse_line(line: str) -> re.Match[str] | None:
    return _LINE.fullmatch(line) if len(line) <= MAX_SETTING_LENGTH else None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank or a comment, with its line number."""
    number, counted_to = 1, 0
    for found in _CONTENT.finditer(text):
        number, counted_to = number + text.count("\n", counted_to, found.start()), found.start()
        yield number, found[1].strip()


def _options(text: str, where: str) -> dict[str, str]:
    options = {key.lower().replace("-", "_"): value for key, value in _OPTION.findall(text)}
    for key in options.keys() - set(_OPTIONS):
        hint = did_you_mean(key, _OPTIONS) or f"use {', '.join(_OPTIONS)}"
        raise SpecError(f"{where}: {key} is not a hostfile's option", hint)
    return options
