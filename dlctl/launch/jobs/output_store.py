"""Stores a script's outputs in the run folder, and updates them atomically."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from dlctl.protocol import file_tree
from dlctl.protocol.file_tree import FILE, FOLDER, LINK, FileEntries, FileEntry, parents_of
from dlctl.protocol.files import remove_tree, safe_join, write_atomically
from dlctl.records.folder import RunFolder

_FILES, _MANIFEST = "files", "manifest.json"


@dataclass
class Manifest:
    """Describes a script's outputs, and which hosts' changes they include.

    It is stored as .outputs.json, so the field names are frozen.
    """

    entries: FileEntries = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    """Files that the script deleted, and that the project or a returning host may still have."""
    outward_links: list[str] = field(default_factory=list)
    """Links that lead out of the outputs. Hosts get them, but the run folder does not."""
    fetched: dict[str, str] = field(default_factory=dict)
    """For each host, the ID of the last listing that was merged."""
    run_id: str = ""
    """Names the working directories on the hosts. It is also here in case the events are lost."""
    attempt: str = ""
    """The ID of the last start of the script whose changes were merged."""
    ranks: dict[str, int] = field(default_factory=dict)
    """For each name that changed in that attempt, the rank of the host whose change was kept."""
    base: str = ""
    """The ID of the last start that is known to have begun with these outputs."""
    is_rebased: bool = False
    """Whether another supervisor made that start, so that the entries were taken from the hosts."""

    def rebase(self, attempt: str, listed: FileEntries) -> bool:
        """Prepare for the changes of this start. Returns false if they are out of date.

        Another supervisor may have restarted the script since these outputs were sent. The hosts'
        listings then count in full, as they hold the changes of the starts in between.
        """
        order, base_order = _order_of(attempt), _order_of(self.base)
        if order > base_order:
            self.entries, self.outward_links = {}, []
            self.removed = [name for name in self.removed if name not in listed]
            self.base, self.is_rebased = attempt, True
        return not (self.is_rebased and order < base_order)

    def merge(
        self, attempt: str, rank: int, listed: FileEntries, changed: list[str], removed: list[str]
    ) -> None:
        """Apply one host's changes, except to names that a host of lower rank has changed."""
        if attempt != self.attempt and (changed or removed):
            self.attempt, self.ranks = attempt, {}
        claimed = {name for name, other in self.ranks.items() if other < rank}
        needed = {parent for name in claimed & self.entries.keys() for parent in parents_of(name)}
        gone = set(self.removed)
        merged = {name: entry for name, entry in listed.items() if name not in gone} | self.entries
        for name in (name for name in [*removed, *changed] if name not in claimed):
            if name in listed and (name not in needed or listed[name].kind == FOLDER):
                merged[name], self.ranks[name] = listed[name], rank
            elif name not in needed:
                merged.pop(name, None)
                self.ranks[name] = rank
                gone.add(name)
        self.entries = {
            n: e for n, e in merged.items() if not file_tree.is_below_non_folder(n, merged)
        }
        in_use = {parent for name in self.entries for parent in parents_of(name)}
        self.removed = sorted(gone - self.entries.keys() - in_use)


class OutputStore:
    """The run folder's outputs/ and its manifest, which change together or not at all.

    The files in outputs/ are authoritative, so a user may add or delete one before resuming. The
    manifest adds the metadata that copying the folder would lose, such as times and hard links.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.outputs
        self._manifest = folder.path / ".outputs.json"
        self._downloads = folder.path / ".outputs.downloads"
        self._staging = folder.path / ".outputs.partial"
        self._committed = folder.path / ".outputs.next"
        self._digests = file_tree.DigestCache()

    def stored_manifest(self) -> Manifest:
        """Return the manifest on disk, or an empty one if it is damaged or, as in 0.1.0, absent."""
        self._finish_commit()
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            stored = json.loads(self._manifest.read_text())
            return Manifest(**stored | {"entries": file_tree.parse(stored["entries"])})
        return Manifest()

    def load(self) -> Manifest:
        """Return the manifest, brought up to date with what outputs/ holds now."""
        manifest = self.stored_manifest()
        known = manifest.entries
        found = file_tree.describe(
            self.path, file_tree.scan(self.path), self._digests, str(self.path)
        )
        manifest.entries = {
            name: known[name] if name in known and _same_content(known[name], entry) else entry
            for name, entry in found.items()
        }
        folders = {name for name, entry in found.items() if entry.kind == FOLDER}
        manifest.outward_links = [
            name
            for name in manifest.outward_links
            if name in known and name not in found and folders.issuperset(parents_of(name))
        ]
        manifest.entries |= {name: known[name] for name in manifest.outward_links}
        manifest.removed = [name for name in manifest.removed if name not in manifest.entries]
        return manifest

    def record_base(self, attempt: str) -> None:
        """Note that these outputs are about to be sent to the hosts, for this start."""
        manifest = dataclasses.replace(self.stored_manifest(), base=attempt, is_rebased=False)
        write_atomically(self._manifest, json.dumps(dataclasses.asdict(manifest)).encode())

    def files_by_digest(self, manifest: Manifest) -> dict[str, Path]:
        """Return the path of each file by its digest. `manifest` must be freshly loaded."""
        return {
            e.content: self.path / name for name, e in manifest.entries.items() if e.kind == FILE
        }

    def commit(
        self, before: Manifest, after: Manifest, download: Callable[[str, FileEntry, Path], None]
    ) -> None:
        """Build the new outputs beside the old ones, and then swap them."""
        remove_tree(self._staging)
        self._staging.mkdir()
        if after.entries != before.entries:
            sources = self.files_by_digest(before)
            for name, entry in after.entries.items():
                if entry.kind == FILE and entry.content not in sources:
                    sources[entry.content] = path = safe_join(
                        self._downloads, _checked_hex(entry.content)
                    )
                    if not path.exists():
                        download(name, entry, path)
            after.outward_links = self._build(self._staging / _FILES, after.entries, sources)
        write_atomically(self._staging / _MANIFEST, json.dumps(dataclasses.asdict(after)).encode())
        self._staging.rename(self._committed)  # after a crash, `_finish_commit` does the rest
        self._finish_commit()
        self._digests.remember(self.path, after.entries)

    def _build(self, root: Path, wanted: FileEntries, sources: dict[str, Path]) -> list[str]:
        """Create the outputs in `root`. Returns the links that were left out, as they lead out."""
        root.mkdir()
        local = {name: _sanitized(entry) for name, entry in wanted.items()}
        file_tree.create(root, local, sources)
        links = [name for name, entry in local.items() if entry.kind == LINK]
        outward = [name for name in links if _leads_out(root, name)]
        for name in outward:
            (root / name).unlink()
            del local[name]
        file_tree.set_metadata(root, local)
        return outward

    def _finish_commit(self) -> None:
        if not self._committed.exists():
            return
        if (self._committed / _FILES).exists():
            if os.path.lexists(self.path):
                self.path.rename(self._committed / "old")
            (self._committed / _FILES).rename(self.path)
        if (self._committed / _MANIFEST).exists():
            (self._committed / _MANIFEST).replace(self._manifest)
        remove_tree(self._downloads)
        remove_tree(self._committed)


def new_attempt_id(supervisor_epoch: int, generation: int) -> str:
    return f"{supervisor_epoch}-{generation}-{secrets.token_hex(8)}"


def _order_of(attempt: str) -> list[int]:
    """Return the numbers in an attempt's ID.

    A later start compares greater. The IDs of older releases have no numbers, and come first.
    """
    return [int(number) for number in attempt.split("-")[:-1]]


def check_names(names: Collection[str]) -> None:
    """Raise ValueError for any name that would lead out of the outputs."""
    for name in names:
        safe_join(Path(), name)


def _same_content(first: FileEntry, second: FileEntry) -> bool:
    return (first.kind, first.content) == (second.kind, second.content)


def _sanitized(entry: FileEntry) -> FileEntry:
    """Make an entry readable by its owner, drop any set-user-ID bit, and make a link relative."""
    owner_bits = 0o700 if entry.kind == FOLDER else 0o600
    return entry._replace(mode=entry.mode & 0o777 | owner_bits, is_absolute=False)


def _leads_out(root: Path, link: str) -> bool:
    return not Path(os.path.realpath(root / link)).is_relative_to(os.path.realpath(root))


def _checked_hex(digest: str) -> str:
    """Return a digest for use as a file name, or raise ValueError if it is not hexadecimal."""
    return bytes.fromhex(digest).hex()
