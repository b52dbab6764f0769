"""These settings say what `--slurm` asks Slurm for."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from dlctl.spec.base import Count, InvalidValue, Settings
from dlctl.spec.cluster.address import Address
from dlctl.spec.limits import MAX_RUN_TASKS
from dlctl.spec.units import parse_duration

_SLURM_TIME = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-9]{2}):([0-9]{2})")
_REFUSED_OPTIONS = re.compile(
    r"--(wrap|array|wait|test-only|help|usage|version|quiet|clusters?)(=|$)|-[aWhVQM]"
)


def parse_slurm_time(text: str) -> float | None:
    """Return the seconds in HOURS:MM:SS or DAYS-HH:MM:SS, or None for any other text."""
    if not (parts := _SLURM_TIME.fullmatch(text.strip())):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def _time_limit(value: Any) -> float:
    text = str(value).strip()
    if re.fullmatch(r"[0-9.]+", text):  # Slurm would read minutes, and dlctl seconds.
        raise InvalidValue(f"{text} has no unit", f"write it like {text}m, 4h or 04:00:00")
    if (seconds := parse_slurm_time(text) or parse_duration(text)) < 60:
        raise InvalidValue(f"{text} is less than Slurm's shortest limit", "give 1m or more")
    return seconds


def _text(value: Any) -> Any:
    if isinstance(value, str) and not value.isprintable():
        raise InvalidValue(f"{value!r} has a line break or a control character", "remove it")
    return str(value) if type(value) is int else value


def _option(text: str) -> str:
    if not re.match(r"--?\w", text):
        raise InvalidValue(f"{text} is not an option", "write each as one item, like --qos=high")
    if _REFUSED_OPTIONS.match(text):
        raise InvalidValue(
            f"{text} cannot be used, as dlctl submits and follows the job", "remove it"
        )
    return text


def _login(text: str) -> str:
    if Address.parse(text).port:
        raise InvalidValue(f"{text} has a port", "give the SSH port as defaults.ssh_port")
    return text


Text = Annotated[str, BeforeValidator(_text)]
TimeLimit = Annotated[
    float, PlainValidator(_time_limit, str), PlainSerializer(lambda seconds: f"{seconds:.0f}s")
]


class SlurmSettings(Settings):
    """This is the `slurm` section of a cluster spec."""

    nodes: Annotated[Count, Field(le=MAX_RUN_TASKS)] = 1
    gpus_per_node: Annotated[Count, Field(le=1024)] | None = None
    partition: Text | None = None
    account: Text | None = None
    time: TimeLimit | None = None
    """At this limit the run saves, and is queued again."""
    login: Annotated[str, AfterValidator(_login)] | None = None
    """The login node to submit on, over SSH. The default is this machine."""
    options: list[Annotated[Text, AfterValidator(_option)]] = []
    """Further options for sbatch."""


def jobs_for_any_nodes(nodes: int) -> dict[str, dict[int, str]]:
    """Return the jobs of a spec that names no hosts.

    The hosts keep these names whichever nodes they get, so that a requeued run finds its files.
    """
    return {"worker": {index: f"slurm-{index + 1}" for index in range(nodes)}}
