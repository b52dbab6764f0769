"""This module tells from its name whether a script's output is a log or a numbered checkpoint."""

from __future__ import annotations

import os
import re
import stat

_LOG = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|wandb|lock)$|tfevents[^/]*$")
_NUMBER = re.compile(r"\d+")
_RANK = re.compile(r"(?i)(rank|worker|node|host|gpu|proc|process|shard)[-_=]?\d+")


def is_log(name: str) -> bool:
    return bool(_LOG.search(name))


def is_event_file(name: str, status: os.stat_result) -> bool:
    """Return whether an output is a TensorBoard file, by TensorBoard's own rule."""
    return "tfevents" in name.rpartition("/")[2] and stat.S_ISREG(status.st_mode)


def pattern_of(name: str) -> str:
    """Return the name without its numbers, which all checkpoints of one series share."""
    return _NUMBER.sub("#", name)


def numbers_in(name: str) -> tuple[int, ...]:
    """Return the numbers in a name's last part that may count steps. A rank is not one."""
    return tuple(map(int, _NUMBER.findall(_RANK.sub("", name.rpartition("/")[2]))))
