"""The files of checkpoints, as hosts and run folders alike keep them.

A checkpoint is a folder of parts. A part is PART.safetensors, and counts only once PART.json
stands beside it with its size and checksum.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .files import digest_of, safe_join
from .frames import JsonObject

FORMAT_VERSION = 1
BEST = "best"
TRAIN_STATE = "course"

CheckpointListing = dict[str, dict[str, JsonObject]]
"""Each checkpoint's parts with their labels. A label that cannot be read is empty."""


class CheckpointId(NamedTuple):
    """Later ones are greater."""

    generation: int
    step: int
    sync_points: int
    """The evaluations and ends of epochs so far, which tell states at one step apart."""

    def __str__(self) -> str:
        return f"step-{self.step:09}-g{self.generation}-p{self.sync_points}"

    @classmethod
    def parse(cls, text: str) -> CheckpointId | None:
        found = re.fullmatch(r"step-([0-9]+)-g([0-9]+)-p([0-9]+)", text)
        return cls(int(found[2]), int(found[1]), int(found[3])) if found else None


def data_file(folder: Path, checkpoint: str, part: str) -> Path:
    return safe_join(folder, f"{checkpoint}/{part}.safetensors")


def manifest_file(folder: Path, checkpoint: str, part: str) -> Path:
    return safe_join(folder, f"{checkpoint}/{part}.json")


def list_parts(folder: Path) -> CheckpointListing:
    listing: CheckpointListing = {}
    for checkpoint in _names_in(folder):
        if CheckpointId.parse(checkpoint.removeprefix(f"{BEST}-")):
            labels = (name for name in _names_in(folder / checkpoint) if name.endswith(".json"))
            listing[checkpoint] = {
                name.removesuffix(".json"): read_manifest(folder / checkpoint / name)
                for name in labels
            }
    return listing


def read_manifest(path: Path) -> JsonObject:
    with contextlib.suppress(OSError, ValueError, AttributeError, KeyError):
        label = json.loads(path.read_bytes())
        if label.pop("crc32") == _checksum(label):
            return label if label["format"] == FORMAT_VERSION else {"format": label["format"]}
    return {}


def _checksum(label: JsonObject) -> int:
    """The same in every format, so that a newer label can be told from a damaged one."""
    return zlib.crc32(json.dumps(label, sort_keys=True).encode())


def write_manifest(path: Path, label: JsonObject) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w") as file:
            json.dump(label | {"crc32": _checksum(label)}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        for each in path.parent.glob(f".{path.name}.*.partial"):  # a killed writer's too
            each.unlink(missing_ok=True)


def find_damage(folder: Path, checkpoint: str, part: str) -> str | None:
    """What is wrong with this part, in words."""
    label, path = (
        read_manifest(manifest_file(folder, checkpoint, part)),
        data_file(folder, checkpoint, part),
    )
    if "sha256" not in label:
        return f"{part}.json cannot be read"
    try:
        if (size := path.stat().st_size) != label["size"]:
            return f"{path.name} has {size:,} of its {label['size']:,} bytes"
        return None if digest_of(path) == label["sha256"] else f"{path.name} fails its checksum"
    except OSError as error:
        return f"{path.name} cannot be read: {error.strerror}"


def remove(folder: Path, checkpoints: Collection[str]) -> None:
    for checkpoint in checkpoints:
        shutil.rmtree(safe_join(folder, checkpoint), ignore_errors=True)


def keep_newest(folder: Path, count: int) -> None:
    """Only those count that have as many parts as any here: a full disk leaves the small ones."""
    listing = list_parts(folder)
    for prefix, kept in ("", count), (f"{BEST}-", 1):
        parts = {
            name: sum(part in label.get("needs", ()) for part, label in labels.items())
            for checkpoint, labels in listing.items()
            if checkpoint.startswith(prefix)
            and (name := CheckpointId.parse(checkpoint[len(prefix) :]))
        }
        most = max(parts.values(), default=0)
        # One more, as the newest may not be whole on the other hosts yet.
        oldest = sorted(name for name in parts if parts[name] == most)[-kept - 1 :][:1]
        remove(folder, [f"{prefix}{name}" for name in parts if name < oldest[0]])


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
