"""This module works out which checkpoints are complete, and where their parts are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dlctl.errors import SpecError
from dlctl.protocol.checkpoint_layout import (
    BEST,
    FORMAT_VERSION,
    TRAIN_STATE,
    CheckpointId,
    CheckpointListing,
    PartManifest,
)

RUN_FOLDER = ""
"""The location of the run folder. Every other location is the name of a host."""

Starts = Sequence[tuple[int, CheckpointId | None]]
"""Each generation that began to train, with the checkpoint that it resumed from."""


class PartCopy(NamedTuple):
    """This is one copy of one part of a checkpoint, on a host or in the run folder."""

    location: str
    checkpoint: str
    part: str
    manifest: PartManifest


class Checkpoint(NamedTuple):
    """This is a complete checkpoint, with all known copies of each of its parts."""

    name: CheckpointId
    parts: dict[str, list[PartCopy]]
    required_parts: list[str]
    """The other parts hold one worker's state each, and another worker's can replace a lost one."""

    @property
    def is_replicated(self) -> bool:
        """True if the checkpoint would survive the loss of any one host."""
        return all(len(self.parts[part]) > 1 for part in self.required_parts)

    @property
    def folders(self) -> set[str]:
        return {copy.checkpoint for copies in self.parts.values() for copy in copies}


class CheckpointIndex:
    """This indexes the checkpoint parts that each location has listed."""

    def __init__(self, listings: Mapping[str, CheckpointListing], starts: Starts = ()) -> None:
        self.listings, self._starts = listings, starts
        self.copies = [
            PartCopy(location, checkpoint, part, manifest)
            for location, listing in listings.items()
            for checkpoint, parts in listing.items()
            for part, manifest in parts.items()
        ]
        for copy in self.copies:
            if copy.manifest.get("format", FORMAT_VERSION) > FORMAT_VERSION:
                problem = f"checkpoint {copy.checkpoint} has format {copy.manifest['format']}"
                raise SpecError(f"{problem}, which this dlctl cannot read", "upgrade dlctl")

    def is_abandoned(self, name: CheckpointId) -> bool:
        """Return whether a later generation resumed from before this checkpoint.

        That happens to a checkpoint that a host saved while it was cut off.
        """
        return any(
            name.generation < generation and (start is None or name > start)
            for generation, start in self._starts
        )

    def complete(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints whose required parts all exist somewhere, newest first."""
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
                # A "loose" part of an earlier checkpoint also fits this one. The newest is used.
                for earlier in sorted((each for each in found if each < name), reverse=True):
                    loose = {p: c for p, c in found[earlier].items() if c[0].manifest.get("loose")}
                    parts = loose | parts
                yield Checkpoint(name, parts, needs)

    def obsolete(self, keep: int, pinned: set[str]) -> dict[str, list[str]]:
        """Return the checkpoints that each location can delete.

        This spares the `pinned` ones, the newest `keep` complete ones and the newest replicated
        one. It also spares any that is newer than all complete ones, as it may be half written.
        """
        complete = list(self.complete())
        kept = [*complete[:keep], *[each for each in complete if each.is_replicated][:1]]
        wanted = pinned.union(*(each.folders for each in kept))
        # The run folder gives up a checkpoint only when it holds newer complete ones itself.
        local = CheckpointIndex({RUN_FOLDER: self.listings.get(RUN_FOLDER, {})}, self._starts)
        wanted_locally = pinned | {str(each.name) for each in list(local.complete())[:keep]}

        def is_obsolete(checkpoint: str, location: str) -> bool:
            name = CheckpointId.parse(checkpoint)
            if not name or checkpoint in (wanted_locally if location == RUN_FOLDER else wanted):
                return False
            return self.is_abandoned(name) or bool(complete and name < complete[0].name)

        return {
            location: [checkpoint for checkpoint in listing if is_obsolete(checkpoint, location)]
            for location, listing in self.listings.items()
        }

    def locations_with_newer_shards(self, checkpoint: Checkpoint | None) -> set[str]:
        """Return the locations with part of a newer checkpoint that a lost host may complete."""
        shards = (copy for copy in self.copies if copy.part in copy.manifest.get("needs", ()))
        named = ((copy.location, CheckpointId.parse(copy.checkpoint)) for copy in shards)
        return {
            location
            for location, name in named
            if name and not self.is_abandoned(name) and (not checkpoint or name > checkpoint.name)
        }

    def missing_parts(self, checkpoint: Checkpoint | None) -> tuple[CheckpointId, list[str]] | None:
        """Return the newest checkpoint of a later step than this one, with the parts it lacks."""
        step = checkpoint.name.step if checkpoint else 0
        needs = {
            name: copy.manifest["needs"]
            for copy in self.copies
            if "needs" in copy.manifest and (name := CheckpointId.parse(copy.checkpoint))
            if name.step > step and not self.is_abandoned(name)
        }
        if not needs:
            return None
        newest = max(needs)
        found = {copy.part for copy in self.copies if copy.checkpoint == str(newest)}
        return newest, [part for part in needs[newest] if part not in found]

    def best_weights(self, metric: str) -> list[PartCopy]:
        """Return all copies of the best weights that this metric chose."""
        return [c for c in self.copies if c.part == BEST and c.manifest.get("metric") == metric]
