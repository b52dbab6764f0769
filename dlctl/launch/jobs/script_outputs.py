"""Copies the files that a script writes: into the run folder, and to all hosts at a restart."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.agent_client import CallFailed, LinkDownError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host, agent_name
from dlctl.hosts.sync.transfer import read_chunks, upload
from dlctl.launch.jobs.output_copies import FoundCopy, find_copy
from dlctl.launch.jobs.output_merger import OutputMerger
from dlctl.launch.jobs.output_store import Manifest, OutputStore, new_attempt_id
from dlctl.protocol import script_rpc
from dlctl.protocol.file_tree import FOLDER, FileEntry
from dlctl.protocol.files import is_within
from dlctl.protocol.paths import CODE, SAVED_WORKDIR
from dlctl.protocol.script_rpc import OutputListing
from dlctl.records.event_writer import EventWriter
from dlctl.spec.units import format_size

logger = logging.getLogger(__name__)

AUTO_FETCH_BYTES = 1 << 30
"""With no --outputs, a host's new files are fetched only if their total is at most this."""
_AGENT_EXIT_SECONDS = 15


class ScriptOutputs:
    """Merges the outputs of all hosts in the run folder, and sends the result back to them.

    If several hosts changed a file of the same name, the host with the lowest rank wins.
    `paths` are the values of `--outputs`.
    """

    def __init__(self, paths: Sequence[str], fleet: Fleet, writer: EventWriter) -> None:
        self._paths, self._fleet, self._writer = list(paths), fleet, writer
        self._store = OutputStore(writer.folder)
        self._listings: dict[str, OutputListing] = {}
        """What each host wrote in the last generation, for the hosts that have been fetched."""
        self._skipped_hosts: set[str] = set()
        """Hosts that were unreachable at a restart, and so have outputs that were not fetched."""
        self._merger = OutputMerger(self._paths, self._store, writer)
        self._lost: dict[str, FoundCopy | None] = {}
        """The hosts of the last generation whose outputs are out of reach, with any copy."""
        self._partly_fetched: set[str] = set()
        """Hosts with incomplete checkpoints. They keep them, as a lost host may come back."""
        self._given_up: set[str] = set()
        """Lost hosts whose peers have dropped their parts of newer checkpoints for good."""
        self._fetch_lock = threading.Lock()  # after Ctrl-C, a fetch continues in its thread

    @property
    def last_hosts(self) -> list[Host]:
        """The hosts of the last generation, in rank order. Other hosts have only older outputs."""
        hosts = self._fleet.hosts
        return [hosts[name] for name in self._writer.state.last_hosts if name in hosts]

    def fetch_from(self, host: Host) -> None:
        """Merge a host's outputs into the run folder, unless that has already been done."""
        with self._fetch_lock:
            if host.name in self._listings or host.name in self._given_up:
                return
            logger.info("fetching the script's outputs from %s", host.name)
            listing = self._list_outputs(host)
            if listing is None:
                return
            if host.name in self._lost:
                if not listing["attempt"]:
                    return  # its working directory is a new one
                if not all(map(self._can_fetch_again, self._partly_fetched)):
                    self._skipped_hosts.add(host.name)
                    return
                self._take_back(host.name)
            with self._explaining_errors(host.name):
                self._merge(host, listing)
            self._listings[host.name] = listing
            self._skipped_hosts.discard(host.name)

    def prepare_hosts(self, hosts: Sequence[Host], generation: int) -> None:
        """Give all hosts the same outputs, so that every rank resumes from the same files."""
        state, fleet = self._writer.state, self._fleet
        with self._explaining_disk_errors():
            run_id = self._store.stored_manifest().run_id or state.launches[0]
        has_run_before = generation or self._store.path.exists()
        is_resume = not (state.has_trained or self._writer.host)
        must_copy = has_run_before and (self._paths or is_resume)
        if must_copy:
            self._writer.write({"type": "phase", "phase": "copying outputs to all hosts"})
            self._fetch_before_restart()
            if self._writer.host and not self._store.stored_manifest().fetched:
                raise TrainingError("only the launcher has the script's outputs")
        elif generation and hosts[1:]:
            self._warn("with no --outputs, each host goes on from the files that it has itself")
        opened = fleet.for_each(lambda host: self._open_workdir(host, run_id), hosts)
        for name in (name for name, has_stable_path in opened.items() if not has_stable_path):
            self._warn(
                f"a copy of this run is using its working directory on {name}, so the script "
                "runs in another, and absolute paths that it saved are out of date"
            )
        attempt_id = new_attempt_id(state.supervisor_epoch, generation)
        attempt = script_rpc.ScriptAttempt(generation=generation, id=attempt_id)
        if must_copy:
            if self._partly_fetched:
                self._given_up |= self._lost.keys()
            with self._explaining_disk_errors():
                self._store.record_base(attempt_id)
                manifest = fleet.result_of(run_in_thread(self._store.load))
                fleet.for_each(lambda host: self._send(host, manifest, attempt), hosts)
        begin = script_rpc.BeginAttempt(paths=self._paths, attempt=attempt)
        fleet.for_each(lambda host: host.client.call(begin), hosts)
        self._skipped_hosts -= {host.name for host in hosts}
        self._listings, self._lost, self._partly_fetched, self._given_up = {}, {}, set(), set()

    def fetch_final(self, on_unfetched: Callable[[str, str], None]) -> set[str]:
        """Fetch at the end of the run. Returns the hosts whose working directories can be deleted.

        `on_unfetched` is called with each host whose outputs cannot be fetched, and the reason.
        """
        safe_to_delete = set(self._fleet.hosts) if self._fetch_last_copies() else set()
        for host in self._hosts_to_fetch():
            try:
                if not host.is_connected:
                    raise HostError("it cannot be reached")
                self.fetch_from(host)
            except StoppedError:
                raise
            except DlctlError as error:
                safe_to_delete.discard(host.name)
                on_unfetched(host.name, error.message)
                # If the host was lost only just now, its copy has not been looked for.
                if host.name not in self._lost and not self._fetch_last_copies():
                    safe_to_delete.clear()
        safe_to_delete -= self._partly_fetched
        for name in safe_to_delete & self._skipped_hosts:
            safe_to_delete.discard(name)
            path = _saved_workdir(self._fleet.hosts[name])
            self._warn(f"what {name} wrote before it was lost stays in {path} until `dlctl clean`")
        unwritten = self._unwritten_paths()
        if unwritten and self._listings:
            self._warn(f"--outputs: the script wrote nothing at {', '.join(unwritten)}")
        for name, listing in self._listings.items():
            if listing["others"] and (unwritten or not self._paths):
                safe_to_delete.discard(name)
                self._warn_left_on_host(self._fleet.hosts[name], listing)
        return safe_to_delete

    def _hosts_to_fetch(self) -> Iterator[Host]:
        """Yield the hosts in rank order, and then any whose fetch `_take_back` has made stale."""
        yield from self.last_hosts
        stale = self._partly_fetched - self._listings.keys()
        yield from (host for host in self.last_hosts if host.name in stale)

    def _can_fetch_again(self, name: str) -> bool:
        host = self._fleet.hosts[name]
        listing = self._list_outputs(host) if host.is_reachable else None
        return bool(listing and listing["attempt"])

    def _take_back(self, name: str) -> None:
        """Stop counting a host as lost. What its peers left out is then fetched after all."""
        del self._lost[name]
        self._warn(f"{name} answers again, so its own outputs are fetched after all")
        for peer in self._partly_fetched:
            self._listings.pop(peer, None)

    def _merge(self, host: Host, listing: OutputListing) -> None:
        """Merge a host's outputs, without the checkpoints that a fault has left incomplete."""
        if snapshot := self._find_snapshot(host):
            self._merger.merge_snapshot(host, snapshot[0], self._lost)
            text = f"{host.name} goes back to its last whole checkpoint, as {snapshot[1]}"
        elif incomplete := self._merger.merge_listing(host, listing, self._lost):
            names, lost = ", ".join(sorted(incomplete)[:3]), ", ".join(self._lost)
            text = f"{names} on {host.name} is left out, as it lacks the part from {lost}"
        else:
            self._partly_fetched.discard(host.name)
            return
        self._partly_fetched.add(host.name)
        self._warn(text)

    def _find_snapshot(self, host: Host) -> tuple[OutputListing, str] | None:
        state = self._writer.state
        tasks = [task for task in state.tasks.values() if task.host == host.name]
        has_finished = tasks and all(task.activity == "finished" for task in tasks)
        if has_finished or not (self._paths and state.last_hosts[1:]):
            return None
        times = [copy.listing["times"] for copy in self._lost.values() if copy]
        oldest = min(times, key=lambda each: each["current_at"], default=None)
        call = script_rpc.ListSnapshot(paths=self._paths, generation=state.generation, lost=oldest)
        with contextlib.suppress(CallFailed):  # the agent of an older release has no such call
            return host.client.call(call)
        return None

    def _list_outputs(self, host: Host) -> OutputListing | None:
        generation = self._writer.state.generation
        call = script_rpc.ListOutputs(
            paths=self._paths, most_bytes=AUTO_FETCH_BYTES, generation=generation
        )
        try:
            return host.client.call(call)
        except CallFailed as error:
            if "unexpected keyword argument" not in error.reason:
                raise
        # The agent is from dlctl 0.1.0. Its tasks have ended, and a new agent can read its files.
        logger.info("replacing the agent on %s, which is from an older release", host.name)
        host.client.shut_down(keep=True)
        host.client.close(time.monotonic() + _AGENT_EXIT_SECONDS)
        self._fleet.connect(host)
        return host.client.call(call)

    def _fetch_before_restart(self) -> None:
        self._fleet.result_of(run_in_thread(self._fetch_copies))
        for host in self._hosts_to_fetch():
            if host.is_reachable:
                self._fleet.result_of(run_in_thread(self.fetch_from, host))
                if self._writer.state.has_trained and self._lost.get(host.name, True) is None:
                    self._warn(f"{host.name} has lost its disk before any outputs were copied")
            elif host.name not in self._listings:
                self._skipped_hosts.add(host.name)
                if not self._lost.get(host.name):
                    problem = f"{host.name} is away, so the script goes on without what it wrote"
                    self._warn(f"{problem} there since its last start")

    def _fetch_last_copies(self) -> bool:
        """Merge the copies at the end of the run. Returns false if that met any error.

        A host's connection may end only during the first call to it. The next try then counts that
        host as lost.
        """
        for attempt in range(len(self.last_hosts) + 1):
            try:
                self._fetch_copies()
                return attempt == 0
            except (HostError, TrainingError) as error:
                logger.info("the copies of lost outputs were not fetched: %s", error.message)
                if not isinstance(error, LinkDownError | AgentGoneError):
                    break
        return False

    def _fetch_copies(self) -> None:
        """Find the hosts that are away or have lost their disks, and merge their copies."""
        with self._fetch_lock:
            hosts, state = self.last_hosts, self._writer.state
            if not (self._paths and state.last_hosts[1:]):
                return
            unlisted = (host for host in hosts if host.name not in self._listings)
            present = {h.name for h in unlisted if h.is_reachable and self._list_outputs(h)}
            lost = [name for name in state.last_hosts if name not in {*present, *self._listings}]
            copies = {name: find_copy(name, state.generation, hosts) for name in lost}
            self._lost |= copies
            for name, copy in copies.items():
                with self._explaining_errors(name):
                    if copy and self._merger.merge_copy(name, copy, self._lost):
                        where = f"their last whole copy, on {copy.holder.name}"
                        self._warn(f"the outputs of {name} are taken from {where}")

    def _open_workdir(self, host: Host, run_id: str) -> bool:
        state = self._writer.state
        name, is_copy = agent_name(run_id, host.name), state.launches != state.local_launches
        return host.client.call(script_rpc.OpenWorkdir(name=name, is_copy=is_copy))

    def _send(self, host: Host, manifest: Manifest, attempt: script_rpc.ScriptAttempt) -> None:
        """Make a host's outputs the same as the run folder's, uploading only what it lacks."""
        client, files = host.client, self._store.files_by_digest(manifest)
        wanted, removed = manifest.entries, manifest.removed
        if missing := client.call(script_rpc.FindMissingOutputs(wanted=wanted, removed=removed)):
            logger.info("sending %d of the script's outputs to %s", len(missing), host.name)
            pack = f"pack-{secrets.token_hex(4)}"
            upload(client, pack, (chunk for each in missing for chunk in read_chunks(files[each])))
            contents = [(digest, files[digest].stat().st_size) for digest in missing]
            client.call(script_rpc.ReceiveOutputs(pack=pack, contents=contents))
        # Files that were too large to fetch are newer than the run folder's.
        keep_local = host.name in self._listings and self._listings[host.name]["too_large"]
        client.call(
            script_rpc.ReplaceOutputs(
                paths=self._paths,
                wanted=wanted,
                removed=removed,
                keep_local=keep_local,
                attempt=attempt,
            )
        )

    def _unwritten_paths(self) -> list[str]:
        """Return the paths of --outputs that hold no file, or only files of the project."""
        code, written = self._writer.folder.code, set()
        for listing in self._listings.values():
            changed = set(listing["changed"])
            for name, fields in listing["entries"].items():
                is_from_script = name in changed or not (code / name).exists()
                if is_from_script and FileEntry(*fields).kind != FOLDER:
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

    @contextlib.contextmanager
    def _explaining_errors(self, host: str) -> Iterator[None]:
        try:
            with self._explaining_disk_errors():
                yield
        except ValueError as error:
            raise HostError(f"{host} sent a file's name that is refused: {error}") from None

    def _warn_left_on_host(self, host: Host, listing: OutputListing) -> None:
        names = listing["others"]
        why = f", more than {format_size(AUTO_FETCH_BYTES)}," if listing["too_large"] else ""
        self._warn(
            f"the script wrote {', '.join(names[:3])}{' and more' if names[3:] else ''}{why} on "
            f"{host.name}; that stays in {_saved_workdir(host)} until "
            "`dlctl clean`, or `--resume` restores it. Name what you want with --outputs"
        )

    def _warn(self, text: str) -> None:
        self._writer.write({"type": "warning", "text": text})


def _saved_workdir(host: Host) -> str:
    """Return where the script's working directory stays after the host's agent has exited."""
    return f"~/.cache/dlctl/agents/{host.agent_name}/{SAVED_WORKDIR}/{CODE}"
