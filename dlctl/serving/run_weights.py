"""Which weights of a run folder are the ones to serve."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from dlctl.errors import SpecError
from dlctl.protocol import checkpoint_layout
from dlctl.records.checkpoint_index import RUN_FOLDER, CheckpointIndex
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.serving.weights import Weights


class Found(NamedTuple):
    origin: str
    paths: list[Path]
    stamp: tuple[int, ...] = ()
    """Tells a file from an earlier one of its name."""


class RunWeights:
    def __init__(self, folder: RunFolder, wants_best: bool) -> None:
        self._folder, self._wants_best = folder, wants_best
        self._events = EventReader(folder)

    def find(self) -> Found | None:
        """The trained model; or of a run that has not come to its end, the newest checkpoint."""
        folder, state = self._folder, self._events.state
        if self._wants_best:
            return _file(folder.best)
        for _ in self._events:
            pass
        listing = {RUN_FOLDER: checkpoint_layout.list_parts(folder.checkpoints)}
        newest = next(CheckpointIndex(listing, state.generation_starts).complete(), None)
        if state.status == "succeeded" or newest is None:
            return _file(folder.model)
        name, shards = (
            str(newest.name),
            set(newest.required_parts) - {checkpoint_layout.TRAIN_STATE},
        )
        paths = [
            checkpoint_layout.data_file(folder.checkpoints, name, part) for part in sorted(shards)
        ]
        return Found(f"checkpoint {name}", paths)

    def take(self, found: Found | None) -> Weights:
        if found is None:
            raise self._absence()
        for path in found.paths if not found.stamp else ():
            place = (self._folder.checkpoints, path.parent.name, path.stem)
            if damage := checkpoint_layout.find_damage(*place):
                raise SpecError(f"{found.origin} is damaged: {damage}", "restore it from a copy")
        return Weights.copied(found.origin, found.paths)

    def _absence(self) -> SpecError:
        name = self._folder.path.name
        if self._folder.is_supervised:
            return SpecError(f"{name} has no such weights yet", "add --watch to wait for them")
        if self._wants_best:
            hint = "train with checkpoint.best, or serve --weights last"
            return SpecError(f"{name} has no {self._folder.best.name}", hint)
        hint = "copy the whole run folder, or train it on with `dlctl train --resume`"
        return SpecError(f"{name} has no {self._folder.model.name} to serve", hint)


def _file(path: Path) -> Found | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return Found(path.name, [path], (facts.st_ino, facts.st_size, facts.st_mtime_ns))
