"""Who holds a host's GPUs and who waits for them, and the calls that read and change that.

A *claim* is one small file in /tmp, which all users' agents read. Its keys are frozen.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypedDict

from .rpc import Call

ClaimKind = Literal["run", "server", "queued"]


class Claimant(TypedDict):
    """A run or a server. One user's claims with the same `id` never stand in each other's way."""

    id: str
    kind: ClaimKind
    name: str


class Claim(Claimant):
    """The GPUs that a claimant has on one host, and those that it waits for, by their UUIDs."""

    holds: list[str]
    wants: list[str]
    """No one who arrived later may take any of these."""
    since: float
    """When the claimant arrived. It is the same on all hosts, so all have the same order."""
    needs: str
    """What it waits for, in words."""


class ListedClaim(Claim):
    """A claim of a living process, with the user who owns its file."""

    user: str
    is_mine: bool
    """Whether that is the user who asks."""


class ClaimListing(TypedDict):
    """The claims on a host."""

    claims: list[ListedClaim]
    locked: list[str]
    """The UUIDs of the GPUs that are locked. An older dlctl locks a GPU, but leaves no claim."""
    now: float


class GpuProcess(TypedDict):
    """A program that computes on a GPU."""

    pid: int
    name: str
    user: str | None
    used_bytes: int | None


class GpuUsage(TypedDict):
    """One GPU's memory, load and programs. A field is None where nvidia-smi does not report it."""

    device: str
    uuid: str
    name: str | None
    total_bytes: int | None
    free_bytes: int | None
    utilization: int | None
    """The percentage of the last moment in which a kernel ran."""
    processes: list[GpuProcess]
    is_busy: bool
    """Whether any program, dlctl's or not, is using it."""


class ReadGpuUsage(Call[list[GpuUsage]], method="gpu_usage"):
    """Asks nvidia-smi about the GPUs that tasks with these variables would see."""

    variables: Mapping[str, str]


class PostClaim(Call[ClaimListing], method="post_claim"):
    """Publishes this claim in place of the agent's last one, if any, and then lists all claims."""

    claim: Claim | None
    uuids: list[str]
    """The GPUs whose locks to check."""
