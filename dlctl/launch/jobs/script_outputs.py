"""Carries what a script writes: between hosts before a restart, and into the run folder."""

from __future__ import annotations

import contextlib
import copy
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host, agent_name
from dlctl.hosts.sync.transfer import RemoteFile, download, read_chunks, upload
from dlctl.launch.jobs.output_store import Manifest, OutputStore, check_names
from dlctl.protocol import file_tree
from dlctl.protocol.file_tree import FOLDER, FileEntry
from dlctl.protocol.files import is_within
from dlctl.protocol.frames import JsonObject
from dlctl.records.event_writer import EventWriter
from dlctl.spec.units import format_size

AUTO_FETCH_BYTES = 1 << 30
"""With no --outputs, a host's new files are fetched if they have no more than this."""


class ScriptOutputs:
    """Merges the hosts' outputs in the run folder, and makes every host's the same as those.

    Where several hosts changed a file of one name, that of the lowest rank counts.
    """

    def __init__(self, paths: Sequence[str], fleet: Fleet, recorder: EventWriter) -> None:
        self._paths, self._fleet, self._recorder = list(paths), fleet, recorder
        self._store = OutputStore(recorder.folder)
        self._listings: dict[str, JsonObject] = {}
        """What each host wrote in the last generation, once it has been fetched."""
        self._passed_over: set[str] = set()
        """Hosts that were away at a restart, and still have outputs that were never fetched."""
        self._fetching = threading.Lock()  # a fetch that Ctrl-C cut short goes on in its thread

    @property
    def writers(self) -> list[Host]:
        """The hosts of the last generation, rank 0's first. What others have is older."""
        hosts = self._fleet.hosts
        return [hosts[name] for name in self._recorder.state.last_hosts if name in hosts]

    def fetch_from(self, host: Host) -> None:
        with self._fetching:
            if host.name in self._listings:
                return
            order = {"most_bytes": AUTO_FETCH_BYTES, "generation": self._recorder.state.generation}
            listing = host.client.call("list_written", b"", paths=self._paths, **order)
            if listing is None:
                return
            if listing["attempt"]:
                try:
                    with self._explaining_disk_errors():
                        self._merge(host, listing)
                except ValueError as error:
                    problem = f"{host.name} sent a file's name that is refused: {error}"
                    raise HostError(problem) from None
            self._listings[host.name] = listing
            self._passed_over.discard(host.name)

    def lay_out(self, readers: Sequence[Host], generation: int) -> None:
        """Before a generation, so that every rank goes on from the same files."""
        state, fleet = self._recorder.state, self._fleet
        with self._explaining_disk_errors():
            run_id = self._store.stored_manifest().run_id or state.launches[0]
        has_past = generation or self._store.path.exists()
        copies = has_past and (self._paths or not state.has_trained)
        if copies:
            self._recorder.record("phase", phase="copying outputs to all hosts")
            self._fetch_all()
        elif generation and readers[1:]:
            self._warn("with no --outputs, each host goes on from the files that it has itself")
        opened = fleet.for_each(lambda host: self._open_workplace(host, run_id), readers)
        for name, has_path in opened.items():
            if not has_path:
                self._warn(
                    f"a copy of this run is using its working directory on {name}, so the script "
                    "runs in another, and absolute paths that it saved are out of date"
                )
        if copies:
            with self._explaining_disk_errors():
                manifest = fleet.result_of(run_in_thread(self._store.load))
                fleet.for_each(lambda host: self._send(host, manifest), readers)
        attempt = {"generation": generation, "id": secrets.token_hex(8)}
        order: JsonObject = {"paths": self._paths, "attempt": attempt}
        fleet.for_each(lambda host: host.client.call("begin_work", **order), readers)
        self._passed_over -= {host.name for host in readers}
        self._listings = {}

    def bring_home(self, on_unfetched: Callable[[str, str], None]) -> set[str]:
        """Returns the hosts whose working directories can go.

        `on_unfetched` gets the name of each host that keeps its outputs, and the reason.
        """
        emptied = set(self._fleet.hosts)
        for host in self.writers:
            try:
                if not host.is_connected:
                    raise HostError("it cannot be reached")
                self.fetch_from(host)
            except DlctlError as error:
                if isinstance(error, StoppedError):
                    raise
                emptied.discard(host.name)
                on_unfetched(host.name, error.message)
        for name in emptied & self._passed_over:
            emptied.discard(name)
            place = _left_on(self._fleet.hosts[name])
            self._warn(f"what {name} wrote before it was lost stays in {place} until `dlctl clean`")
        absent = self._never_written()
        if absent and self._listings:
            self._warn(f"--outputs: the script wrote nothing at {', '.join(absent)}")
        for name, listing in self._listings.items():
            if listing["others"] and (absent or not self._paths):
                emptied.discard(name)
                self._warn_of_kept(self._fleet.hosts[name], listing)
        return emptied

    def _fetch_all(self) -> None:
        for host in self.writers:
            if host.is_reachable:
                self._fleet.result_of(run_in_thread(self.fetch_from, host))
            elif host.name not in self._listings:
                self._passed_over.add(host.name)
                problem = f"{host.name} is away, so the script goes on without what it wrote there"
                self._warn(f"{problem} since its last start")

    def _merge(self, host: Host, listing: JsonObject) -> None:
        listed, changed, removed = (
            file_tree.parse(listing["entries"]),
            listing["changed"],
            listing["removed"],
        )
        check_names([*changed, *removed])
        before, mark = self._store.load(), json.dumps([listing["attempt"], self._paths])
        if before.fetched.get(host.name) == mark:  # by an earlier launcher
            return
        after = copy.deepcopy(before)
        rank = self._recorder.state.last_hosts.index(host.name)
        after.merge(listing["attempt"], rank, listed, changed, removed)
        after.fetched[host.name] = mark
        after.run_id = after.run_id or self._recorder.state.launches[0]

        def download_file(name: str, entry: FileEntry, destination: Path) -> None:
            remote = RemoteFile(f"{listing['folder']}/{name}", entry.size, entry.content)
            download(host.client, remote, destination)

        self._store.commit(before, after, download_file)
        names = [name for name in [*changed, *removed] if after.ranks.get(name) == rank]
        self._recorder.record("outputs", host=host.name, names=names)
        if outward := [name for name in after.outward_links if name in names]:
            self._warn(
                f"the link {outward[0]} leads out of the script's working directory, to "
                f"{after.entries[outward[0]].content}; hosts get the link, but neither it nor what "
                "it points to is fetched"
            )

    def _open_workplace(self, host: Host, run_id: str) -> bool:
        state = self._recorder.state
        name, is_copy = agent_name(run_id, host.name), state.launches != state.local_launches
        return host.client.call("open_workplace", work_name=name, is_copy=is_copy)

    def _send(self, host: Host, manifest: Manifest) -> None:
        connection, files = host.client, self._store.files_by_digest(manifest)
        outputs: JsonObject = {"wanted": manifest.entries, "removed": manifest.removed}
        if lacking := connection.call("lacking_outputs", **outputs):
            pack = f"pack-{secrets.token_hex(4)}"
            upload(
                connection, pack, (part for each in lacking for part in read_chunks(files[each]))
            )
            contents = [(digest, files[digest].stat().st_size) for digest in lacking]
            connection.call("receive_outputs", pack=pack, contents=contents)
        # Files that were too large to fetch are newer than the run folder's.
        keep_own = self._listings.get(host.name, {}).get("too_large", False)
        connection.call("replace_outputs", paths=self._paths, keep_own=keep_own, **outputs)

    def _never_written(self) -> list[str]:
        """The paths of --outputs that hold no file, or only what the project came with."""
        code, written = self._recorder.folder.code, set()
        for listing in self._listings.values():
            changed = set(listing["changed"])
            for name, fields in listing["entries"].items():
                is_own = name in changed or not (code / name).exists()
                if is_own and FileEntry(*fields).kind != FOLDER:
                    written.add(name)
        return [
            path
            for path in self._paths
            if not any(is_within(name, [path]) or is_within(path, [name]) for name in written)
        ]

    @contextlib.contextmanager
    def _explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot update {self._store.path}: {error.strerror}"
            raise TrainingError(problem, "check the space and permissions there") from None

    def _warn_of_kept(self, host: Host, listing: JsonObject) -> None:
        names = listing["others"]
        why = f", more than {format_size(AUTO_FETCH_BYTES)}," if listing["too_large"] else ""
        self._warn(
            f"the script wrote {', '.join(names[:3])}{' and more' if names[3:] else ''}{why} on "
            f"{host.name}; that stays in {_left_on(host)} until "
            "`dlctl clean`, or `--resume` takes it up. Name what you want with --outputs"
        )

    def _warn(self, text: str) -> None:
        self._recorder.record("warning", text=text)


def _left_on(host: Host) -> str:
    return f"~/.cache/dlctl/agents/{host.agent_name}/left/code"
