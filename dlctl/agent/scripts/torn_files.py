"""This module recognises a checkpoint that a script did not finish writing."""

from __future__ import annotations

import json
import struct
import zipfile
from collections import Counter
from pathlib import Path

from ...protocol.file_tree import FILE, FOLDER, Stats, kind_of
from ...protocol.output_names import is_log, numbers_in, pattern_of

_SHORT_SHARE = 0.9
_MAX_HEADER_BYTES = 100 << 20


def find_torn(root: Path, outputs: Stats, whole: Stats) -> str | None:
    """Return a file or folder among the outputs that is cut short. `whole` is an earlier state."""
    files = {n: each for n, each in outputs.items() if kind_of(each) == FILE and not is_log(n)}
    least_sizes: dict[str, int] = {}
    for name, status in whole.items():
        pattern = pattern_of(name)
        least_sizes[pattern] = min(status.st_size, least_sizes.get(pattern, status.st_size))
    for name, status in files.items():
        if name in whole and whole[name].st_mtime_ns == status.st_mtime_ns:
            continue
        is_whole = _is_whole(root / name, status.st_size)
        if is_whole is None:
            is_whole = status.st_size >= _SHORT_SHARE * least_sizes.get(pattern_of(name), 0)
        if not is_whole:
            return name
    numbered = (n for n, each in whole.items() if kind_of(each) == FOLDER and numbers_in(n))
    newest = {pattern_of(name): name for name in sorted(numbered, key=numbers_in)}
    for name in (n for n, each in outputs.items() if kind_of(each) == FOLDER and n not in whole):
        last = newest.get(pattern_of(name))
        if last and _contents(last, whole) - _contents(name, outputs):
            return name
    return None


def _contents(folder: str, stats: Stats) -> Counter[str]:
    inside = (name for name in stats if name.startswith(f"{folder}/") and not is_log(name))
    return Counter(pattern_of(name.removeprefix(folder)) for name in inside)


def _is_whole(path: Path, size: int) -> bool | None:
    """Check a file from `torch.save`, which is a zip, or from safetensors. Otherwise None."""
    with path.open("rb") as file:
        start = file.read(8)
        if start.startswith(b"PK\x03\x04"):
            return zipfile.is_zipfile(file)
        if path.suffix != ".safetensors":
            return None
        try:
            (length,) = struct.unpack("<Q", start)
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            ends = [each["data_offsets"][1] for each in header.values() if "data_offsets" in each]
        except (ValueError, TypeError, AttributeError, struct.error):
            return False
        return size >= 8 + length + max(ends, default=0)
