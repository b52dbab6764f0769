"""The layout of checkpoints on disk, which is the same on hosts and in run folders.

A checkpoint is a folder of parts. A part is a file PART.safetensors. It counts only once its
manifest, PART.json, has been written beside it with the part's size and checksum. All names and
keys on disk are frozen.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from .files import digest_of, safe_join

FORMAT_VERSION = 1
BEST = "best"
"""The part that holds the best weights, and the prefix of its checkpoint's name."""
TRAIN_STATE = "course"
"""The part that holds the training state that all workers share, such as their progress."""


class PartManifest(TypedDict, total=False):
    """The contents of PART.json.

    A manifest that cannot be read is empty, and one in another format has only `format`.
    """

    format: int
    size: int
    sha256: str
    needs: list[str]
    """The parts without which the checkpoint cannot be loaded."""
    examples: int
    """The number of examples trained on so far."""
    loose: bool
    """True for a worker's part under parameter servers, which fits any later checkpoint too."""
    # Only the best weights have the fields below.
    metric: str
    value: float
    metrics: dict[str, float]


CheckpointListing = dict[str, dict[str, PartManifest]]
"""The manifests in a folder of checkpoints, by checkpoint name and then by part."""


class CheckpointId(NamedTuple):
    """Identifies a checkpoint. A later checkpoint compares greater, and `str` gives its name."""

    generation: int
    step: int
    sync_points: int
    """The number of evaluations and epoch ends so far, which orders the states of one step."""

    def __str__(self) -> str:
        return f"step-{self.step:09}-g{self.generation}-p{self.sync_points}"

    @classmethod
    def parse(cls, text: str) -> CheckpointId | None:
        found = re.fullmatch(r"step-([0-9]+)-g([0-9]+)-p([0-9]+)", text)
        return cls(int(found[2]), int(found[1]), int(found[3])) if found else None


def worker_shard(index: int, count: int) -> str:
    """Name the part with one worker's rows of a model that is sharded over `count` workers."""
    return f"shard-{index}-of-{count}"


def data_file(folder: Path, checkpoint: str, part: str) -> Path:
    return safe_join(folder, f"{checkpoint}/{part}.safetensors")


def manifest_file(folder: Path, checkpoint: str, part: str) -> Path:
    return safe_join(folder, f"{checkpoint}/{part}.json")


def list_parts(folder: Path) -> CheckpointListing:
    listing: CheckpointListing = {}
    for checkpoint in _names_in(folder):
        if CheckpointId.parse(checkpoint.removeprefix(f"{BEST}-")):
            listing[checkpoint] = {
                name.removesuffix(".json"): read_manifest(folder / checkpoint / name)
                for name in _names_in(folder / checkpoint)
                if name.endswith(".json")
            }
    return listing


def read_manifest(path: Path) -> PartManifest:
    with contextlib.suppress(OSError, ValueError, AttributeError, KeyError):
        manifest = json.loads(path.read_bytes())
        if manifest.pop("crc32") == _checksum(manifest):
            is_known_format = manifest["format"] == FORMAT_VERSION
            return manifest if is_known_format else {"format": manifest["format"]}
    return {}


def _checksum(manifest: Mapping[str, object]) -> int:
    """Return the CRC-32 of a manifest.

    This is the same in every format, so that a newer manifest is not taken for a damaged one.
    """
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def write_manifest(path: Path, manifest: PartManifest) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w") as file:
            json.dump({**manifest, "crc32": _checksum(manifest)}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        # A writer that was killed may have left a partial file too.
        for leftover in path.parent.glob(f".{path.name}.*.partial"):
            leftover.unlink(missing_ok=True)


def find_damage(folder: Path, checkpoint: str, part: str) -> str | None:
    """Return what is wrong with a part, or None if it matches its manifest."""
    manifest = read_manifest(manifest_file(folder, checkpoint, part))
    path = data_file(folder, checkpoint, part)
    if "sha256" not in manifest:
        return f"{part}.json cannot be read"
    try:
        if (size := path.stat().st_size) != manifest["size"]:
            return f"{path.name} has {size:,} of its {manifest['size']:,} bytes"
        return None if digest_of(path) == manifest["sha256"] else f"{path.name} fails its checksum"
    except OSError as error:
        return f"{path.name} cannot be read: {error.strerror}"


def remove(folder: Path, checkpoints: Collection[str]) -> None:
    for checkpoint in checkpoints:
        shutil.rmtree(safe_join(folder, checkpoint), ignore_errors=True)


def keep_newest(folder: Path, count: int) -> None:
    """Remove all but the newest checkpoints and the newest best weights.

    Only the checkpoints with the most required parts count, because a full disk still has room for
    the small parts. One extra is kept, because the newest may be incomplete on the other hosts.
    """
    listing = list_parts(folder)
    for prefix, kept in ("", count), (f"{BEST}-", 1):
        part_counts = {
            found: sum(part in manifest.get("needs", ()) for part, manifest in manifests.items())
            for name, manifests in listing.items()
            if name.startswith(prefix) and (found := CheckpointId.parse(name[len(prefix) :]))
        }
        most = max(part_counts.values(), default=0)
        newest = sorted(each for each in part_counts if part_counts[each] == most)[-kept - 1 :]
        remove(folder, [f"{prefix}{each}" for each in part_counts if each < newest[0]])


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
