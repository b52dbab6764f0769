"""This module holds what a run's events have said so far about one task."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlctl.protocol.events import GenerationMember


@dataclass
class TaskState:
    """This is the placement and the latest status of one task of the current generation."""

    host: str
    device: str
    role: str
    rank: int | None
    activity: str = "starting"
    step: int = 0
    examples: int = 0
    peak_bytes: int | None = None
    predicted_bytes: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """The time spent so far in each kind of span, such as compute or waiting."""
    has_failed: bool = False

    @classmethod
    def from_member(cls, member: GenerationMember) -> TaskState:
        return cls(
            member["host"],
            member["device"],
            member["role"],
            member["rank"],
            predicted_bytes=member.get("predicted_bytes"),
        )
