"""Merges one host's changes to a script's outputs into the run folder."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import RemoteFile, download
from dlctl.launch.jobs.output_copies import FoundCopy, incomplete_checkpoints
from dlctl.launch.jobs.output_store import Manifest, OutputStore, check_names
from dlctl.protocol import file_tree
from dlctl.protocol.file_tree import FileEntries, FileEntry
from dlctl.protocol.files import is_within
from dlctl.protocol.script_rpc import OutputListing
from dlctl.records.event_writer import EventWriter


class OutputMerger:
    """Merges each listing once. A name that would lead out of the outputs raises ValueError.

    A merge of a copy or a snapshot, or one that leaves checkpoints out, is partial. It records
    which hosts were lost. If one of them comes back, newer outputs are merged on top.
    """

    def __init__(self, paths: list[str], store: OutputStore, writer: EventWriter) -> None:
        self._paths, self._store, self._writer = paths, store, writer

    def merge_listing(
        self, host: Host, listing: OutputListing, lost: Mapping[str, FoundCopy | None]
    ) -> set[str]:
        """Merge a host's outputs. Returns the checkpoints that `lost` hosts leave incomplete."""
        if not (attempt := listing["attempt"]):
            return set()
        listed, changed = file_tree.parse(listing["entries"]), listing["changed"]
        manifest, ranks = self._store.stored_manifest(), self._writer.state.last_hosts
        new, incomplete = [name for name in changed if name not in manifest.entries], set()
        for name, found in lost.items():
            if manifest.fetched.get(name) != self._listing_id(attempt, without=None):
                copied = found.listing["entries"] if found else {}
                is_first = ranks.index(name) == 0
                incomplete |= incomplete_checkpoints(new, listed, copied, is_first)

        listed = {name: entry for name, entry in listed.items() if not is_within(name, incomplete)}
        changed = [name for name in changed if not is_within(name, incomplete)]
        removed, download_file = listing["removed"], _downloader(host, listing)
        without = lost if incomplete else None
        self._merge(host.name, attempt, without, listed, changed, removed, download_file)
        return incomplete

    def merge_snapshot(self, host: Host, listing: OutputListing, lost: Collection[str]) -> None:
        """Merge an earlier state of a host's outputs."""
        if attempt := listing["attempt"]:
            listed, download_file = file_tree.parse(listing["entries"]), _downloader(host, listing)
            changed, removed = listing["changed"], listing["removed"]
            self._merge(host.name, attempt, lost, listed, changed, removed, download_file)

    def merge_copy(self, host: str, found: FoundCopy, lost: Collection[str]) -> bool:
        """Merge the copy of a lost host's outputs. Returns false if the run folder has them."""

        def download_file(name: str, entry: FileEntry, destination: Path) -> None:
            remote = RemoteFile(f"{found.folder}/{entry.content}", entry.size, entry.content)
            download(found.holder.client, remote, destination)

        attempt, removed = found.listing["attempt"]["id"], found.listing["removed"]
        listed = file_tree.parse(found.listing["entries"])
        return self._merge(host, attempt, lost, listed, list(listed), removed, download_file)

    def _merge(
        self,
        host: str,
        attempt: str,
        without: Collection[str] | None,
        listed: FileEntries,
        changed: list[str],
        removed: list[str],
        download_file: Callable[[str, FileEntry, Path], None],
    ) -> bool:
        """Merge one listing. `without` names the lost hosts if the merge is partial."""
        check_names([*changed, *removed])
        before = self._store.load()
        if not self._is_newer(before, host, attempt, without):
            return False
        after, state = copy.deepcopy(before), self._writer.state
        if self._paths and not after.rebase(attempt, listed):
            return False
        rank = state.last_hosts.index(host)
        after.merge(attempt, rank, listed, changed, removed)
        after.fetched[host] = self._listing_id(attempt, without)
        after.run_id = after.run_id or state.launches[0]
        self._store.commit(before, after, download_file)
        names = [name for name in [*changed, *removed] if after.ranks.get(name) == rank]
        self._writer.write({"type": "outputs", "host": host, "names": names})
        if outward := [name for name in after.outward_links if name in names]:
            text = (
                f"the link {outward[0]} leads out of the script's working directory, to "
                f"{after.entries[outward[0]].content}; hosts get the link, but neither it nor what "
                "it points to is fetched"
            )
            self._writer.write({"type": "warning", "text": text})
        return True

    def _is_newer(
        self, manifest: Manifest, host: str, attempt: str, without: Collection[str] | None
    ) -> bool:
        """Return whether a merge goes beyond the last one, which may be an earlier launcher's."""
        last = json.loads(manifest.fetched.get(host, "[]"))
        if last[:2] != [attempt, self._paths]:
            return True
        if without is None:
            return "partial" in last[2:]
        # A lost host has only one copy, but the others may go on once another host is back.
        return host not in without and set(without) < set(last[3:])

    def _listing_id(self, attempt: str, without: Collection[str] | None) -> str:
        partial = [] if without is None else ["partial", *sorted(without)]
        return json.dumps([attempt, self._paths, *partial])


def _downloader(host: Host, listing: OutputListing) -> Callable[[str, FileEntry, Path], None]:
    def download_file(name: str, entry: FileEntry, destination: Path) -> None:
        remote = RemoteFile(f"{listing['folder']}/{name}", entry.size, entry.content)
        download(host.client, remote, destination)

    return download_file
