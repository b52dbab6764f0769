"""This module parses task names (`worker:1`) and addresses (`gpu1:2222`)."""

from __future__ import annotations

import functools
import ipaddress
import re
from dataclasses import dataclass

from dlctl.spec.base import InvalidValue
from dlctl.spec.limits import MAX_NAME_LENGTH, MAX_TASKS

LOCALHOST = "localhost"
JOB_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
USER_NAME = re.compile(r"\w[\w.@\\-]*\$?")

_ADDRESS = re.compile(
    r"(?:(?P<user>.+)@)?(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>\w[\w.+-]*))(?::(?P<port>[0-9]{1,9}))?"
)
_TASK = re.compile(
    rf"({JOB_NAME.pattern}):(\d{{1,18}})|/job:({JOB_NAME.pattern})/task:(\d{{1,18}})"
)


@dataclass(frozen=True, order=True)
class TaskName:
    """A task's name is its job and its index in that job, written `worker:1`."""

    job: str
    index: int

    @classmethod
    def parse(cls, text: str) -> TaskName:
        match = _TASK.fullmatch(text.strip())
        if not match:
            raise InvalidValue(f"{text} is not a task", "write it like worker:1")
        return cls(match[1] or match[3], int(match[2] or match[4]))

    def __str__(self) -> str:
        return f"{self.job}:{self.index}"

    @property
    def file_stem(self) -> str:
        return f"{self.job}-{self.index}"


@dataclass(frozen=True)
class Address:
    """An address is a host with an optional port and SSH user, written `user@gpu1:2222`."""

    host: str
    port: int | None = None
    user: str | None = None

    @classmethod
    @functools.lru_cache(MAX_TASKS)  # ClusterConfig.tasks() parses every address on each call
    def parse(cls, text: str) -> Address:
        text = text.strip()
        if len(text) > MAX_NAME_LENGTH:
            problem = f"an address may have {MAX_NAME_LENGTH} characters, not {len(text):,}"
            raise InvalidValue(problem, "check for a missing comma or line break")
        if _is_ipv6(text):
            return cls(text)
        match = _ADDRESS.fullmatch(text)
        if (
            not match
            or (match["ipv6"] and not _is_ipv6(match["ipv6"]))
            or (match["user"] and not USER_NAME.fullmatch(match["user"]))
        ):
            raise InvalidValue(
                f"{text!r} is not an address", "write it like gpu1, gpu1:2222 or [fd00::1]:2222"
            )
        port = int(match["port"]) if match["port"] else None
        if port is not None and not 1 <= port <= 65535:
            raise InvalidValue(
                f"port {port} of {text} is out of range",
                "use 1 to 65535, or leave the port out to get a free one",
            )
        return cls(match["ipv6"] or match["name"], port, match["user"])

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{user}{host}:{self.port}" if self.port else f"{user}{host}"


def _is_ipv6(text: str) -> bool:
    if ":" not in text or not re.fullmatch(r"[0-9A-Fa-f:.]+(%[\w.-]+)?", text):
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
