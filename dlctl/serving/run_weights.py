"""Finds the weights to serve in a run folder."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from dlctl.errors import SpecError
from dlctl.protocol import checkpoint_layout
from dlctl.records.checkpoint_index import RUN_FOLDER, CheckpointIndex
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.serving.weights import Weights
from dlctl.spec.run.config import RunConfig


class WeightFiles(NamedTuple):
    """The files in a run folder that hold one set of weights."""

    source: str
    """The name of the file or checkpoint, for messages."""
    paths: list[Path]
    file_stamp: tuple[int, ...] = ()
    """Tells a model file from an earlier file of the same name. It is empty for a checkpoint."""


class RunWeights:
    """The best or the latest weights of a run, which may still be training."""

    def __init__(self, folder: RunFolder, use_best: bool) -> None:
        self._folder, self._use_best = folder, use_best
        self._events = EventReader(folder)

    def find(self) -> WeightFiles | None:
        """Find the best weights, the final model, or an unfinished run's newest checkpoint."""
        folder, state = self._folder, self._events.state
        if self._use_best:
            return _model_file(folder.best)
        for _ in self._events:  # reading the new events updates `state`
            pass
        listing = {RUN_FOLDER: checkpoint_layout.list_parts(folder.checkpoints)}
        newest = next(CheckpointIndex(listing, state.generation_starts).complete(), None)
        if state.status == "succeeded" or newest is None:
            return _model_file(folder.model) or _model_folder(folder.model_folder)
        name = str(newest.name)
        shards = sorted(set(newest.required_parts) - {checkpoint_layout.TRAIN_STATE})
        paths = [checkpoint_layout.data_file(folder.checkpoints, name, part) for part in shards]
        return WeightFiles(f"checkpoint {name}", paths)

    def copy(self, files: WeightFiles | None) -> Weights:
        """Copy the files that `find` returned. Raises if they are missing or damaged."""
        files = self.checked(files)
        return Weights.copy_from(files.source, files.paths)

    def checked(self, files: WeightFiles | None) -> WeightFiles:
        if files is None:
            raise self._missing_error()
        is_checkpoint = not files.file_stamp
        for path in files.paths if is_checkpoint else ():
            name, part = path.parent.name, path.stem
            if damage := checkpoint_layout.find_damage(self._folder.checkpoints, name, part):
                raise SpecError(f"{files.source} is damaged: {damage}", "restore it from a copy")
        return files

    def _missing_error(self) -> SpecError:
        name = self._folder.path.name
        if self._folder.is_supervised:
            hint = "wait for its first checkpoint; `dlctl serve --watch` does so"
            return SpecError(f"{name} has no such weights yet", hint)
        if self._use_best:
            hint = "train with checkpoint.best, or use --weights last"
            return SpecError(f"{name} has no {self._folder.best.name}", hint)
        hint = "copy the whole run folder, or continue the run with `dlctl train --resume`"
        return SpecError(f"{name} has no {self._folder.model.name}", hint)


def _model_file(path: Path) -> WeightFiles | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return WeightFiles(path.name, [path], (stat.st_ino, stat.st_size, stat.st_mtime_ns))


def _model_folder(path: Path) -> WeightFiles | None:
    """A pretrained run that trained all its weights keeps them only in this folder."""
    if not (config := _model_file(path / "config.json")):
        return None
    paths = sorted(each for each in path.iterdir() if each.is_file())
    return WeightFiles(f"{path.name}/", paths, config.file_stamp)


def without_base_model(config: RunConfig, folder: RunFolder) -> RunConfig:
    """Let a run that trained all its weights take its config and tokenizer from its own model/."""
    if not config.pretrained or config.lora or not (folder.model_folder / "config.json").exists():
        return config
    return config.with_pretrained(pretrained=str(folder.model_folder), revision=None)
