"""Which checkpoints can be put together from the parts that hosts and the run folder have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dlctl.errors import SpecError
from dlctl.protocol.checkpoint_layout import (
    BEST,
    FORMAT_VERSION,
    TRAIN_STATE,
    CheckpointId,
    CheckpointListing,
)

RUN_FOLDER = ""
"""The run folder, among the names of hosts."""

Starts = Sequence[tuple[int, CheckpointId | None]]
"""Each generation that began to train, and the checkpoint that it went on from."""


class PartCopy(NamedTuple):
    location: str
    checkpoint: str
    part: str
    manifest: dict[str, Any]


class Checkpoint(NamedTuple):
    name: CheckpointId
    parts: dict[str, list[PartCopy]]
    required_parts: list[str]
    """The other parts are workers' own, and a survivor's can stand in for one."""

    @property
    def is_replicated(self) -> bool:
        """Whichever one host is lost."""
        return all(len(self.parts[part]) > 1 for part in self.required_parts)

    @property
    def folders(self) -> set[str]:
        return {copy.checkpoint for copies in self.parts.values() for copy in copies}


class CheckpointIndex:
    def __init__(self, listings: Mapping[str, CheckpointListing], starts: Starts = ()) -> None:
        self.listings, self._starts = listings, starts
        self.copies = [
            PartCopy(place, checkpoint, part, label)
            for place, listing in listings.items()
            for checkpoint, parts in listing.items()
            for part, label in parts.items()
        ]
        for copy in self.copies:
            if copy.manifest.get("format", FORMAT_VERSION) > FORMAT_VERSION:
                problem = f"checkpoint {copy.checkpoint} has format {copy.manifest['format']}"
                raise SpecError(f"{problem}, which this dlctl cannot read", "upgrade dlctl")

    def is_abandoned(self, name: CheckpointId) -> bool:
        """A later generation went on from before it, as with what a cut-off host saved."""
        return any(
            name.generation < generation and (start is None or name > start)
            for generation, start in self._starts
        )

    def complete(self) -> Iterator[Checkpoint]:
        """The newest first."""
        found: dict[CheckpointId, dict[str, list[PartCopy]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for copy in self.copies:
            name = CheckpointId.parse(copy.checkpoint)
            if name and "sha256" in copy.manifest and not self.is_abandoned(name):
                found[name][copy.part].append(copy)
        for name in sorted(found, reverse=True):
            parts = dict(found[name])
            needs = (
                parts[TRAIN_STATE][0].manifest["needs"] if TRAIN_STATE in parts else [TRAIN_STATE]
            )
            if parts.keys() >= set(needs):
                for earlier in sorted((each for each in found if each < name), reverse=True):
                    loose = {p: c for p, c in found[earlier].items() if c[0].manifest.get("loose")}
                    parts = loose | parts
                yield Checkpoint(name, parts, needs)

    def obsolete(self, keep: int, pinned: set[str]) -> dict[str, list[str]]:
        """What each place can remove. One newer than all that are whole may be being written."""
        whole = list(self.complete())
        kept = [*whole[:keep], *[each for each in whole if each.is_replicated][:1]]
        wanted = pinned.union(*(each.folders for each in kept))
        # Those of the run folder go only when it has newer ones of its own.
        own = CheckpointIndex(
            {RUN_FOLDER: self.listings.get(RUN_FOLDER, {})}, self._starts
        ).complete()
        wanted_here = pinned | {str(each.name) for each in list(own)[:keep]}

        def is_obsolete(checkpoint: str, place: str) -> bool:
            name = CheckpointId.parse(checkpoint)
            if not name or checkpoint in (wanted_here if place == RUN_FOLDER else wanted):
                return False
            return self.is_abandoned(name) or bool(whole and name < whole[0].name)

        return {
            place: [checkpoint for checkpoint in listing if is_obsolete(checkpoint, place)]
            for place, listing in self.listings.items()
        }

    def locations_with_newer_shards(self, checkpoint: Checkpoint | None) -> set[str]:
        """Those with a shard of a later one, which a host that is away may make whole."""
        shards = (copy for copy in self.copies if copy.part in copy.manifest.get("needs", ()))
        named = ((copy.location, CheckpointId.parse(copy.checkpoint)) for copy in shards)
        return {
            place
            for place, name in named
            if name and not self.is_abandoned(name) and (not checkpoint or name > checkpoint.name)
        }

    def best_weights(self, metric: str) -> list[PartCopy]:
        return [c for c in self.copies if c.part == BEST and c.manifest.get("metric") == metric]
