"""Carries what a script writes: between hosts before a restart, and into the run folder."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dlctl.agent.files import digest_of, inside, is_within, make_link
from dlctl.agent.folders import CODE
from dlctl.agent.frames import Message
from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.host import Host
from dlctl.hosts.transfer import RemoteFile, download
from dlctl.hosts.tree import Tree, files_in
from dlctl.launch.fleet import Fleet
from dlctl.records.recorder import Recorder
from dlctl.spec.units import format_size
from dlctl.transport.background import in_background

UNASKED_BYTES = 1 << 30
"""With no --outputs, a host's new files are fetched if they have no more than this."""


class ScriptOutputs:
    """Where several hosts wrote a file of one name, that of the lowest rank counts."""

    def __init__(self, paths: Sequence[str], fleet: Fleet, recorder: Recorder) -> None:
        self._paths, self._fleet, self._recorder = list(paths), fleet, recorder
        self._folder = recorder.folder.outputs
        self._listings: dict[str, Message] = {}
        """What each host wrote in the last generation, once it has been fetched."""

    @property
    def writers(self) -> list[Host]:
        """The hosts of the last generation, rank 0's first. What others have is older."""
        hosts = self._fleet.hosts
        return [hosts[name] for name in self._recorder.state.last_hosts if name in hosts]

    def fetch_from(self, host: Host) -> None:
        """To be called in rank order."""
        if host.name in self._listings:
            return
        listing = host.connection.call("list_written", paths=self._paths, most_bytes=UNASKED_BYTES)
        if listing is None:
            return
        try:
            names = self._apply(host, listing)
        except ValueError as error:
            raise HostError(f"{host.name} sent a file's name that is refused: {error}") from None
        except OSError as error:
            hint = "check the space and permissions there"
            raise TrainingError(f"cannot write to {self._folder}: {error.strerror}", hint) from None
        self._recorder.record("outputs", host=host.name, names=names)
        self._listings[host.name] = listing | {"has": names if listing["folder"] == CODE else []}

    def lay_out(self, readers: Sequence[Host], is_first: bool) -> None:
        """Before a generation, so that every rank goes on from the same files."""
        is_resumed, links = not self._recorder.state.has_trained, {}
        if not is_first and (self._paths or is_resumed):
            links = self._pass_round(readers)
        elif not is_first and readers[1:]:
            self._warn("with no --outputs, each host goes on from the files that it has itself")
        order: Message = {"paths": self._paths, "links": links}
        self._fleet.each(lambda host: host.connection.call("begin_work", **order), readers)
        self._listings = {}

    def bring_home(self) -> set[str]:
        """Returns the hosts whose working directories can go."""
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
                self._warn(f"the outputs on {host.name} were not fetched: {error.message}")
        here = files_in(self._folder)
        absent = [path for path in self._paths if not any(is_within(n, [path]) for n in here)]
        if absent and self._listings:
            self._warn(f"--outputs: the script wrote nothing at {', '.join(absent)}")
        for name, listing in self._listings.items():
            if listing["others"] and (absent or not self._paths):
                emptied.discard(name)
                self._warn_of_kept(self._fleet.hosts[name], listing["others"])
        return emptied

    def _apply(self, host: Host, listing: Message) -> list[str]:
        """Returns the names that no other host had been fetched for."""
        taken = self._recorder.state.fetched_outputs
        files, links, removed = (
            [name for name in listing[kind] if name not in taken]
            for kind in ("files", "links", "removed")
        )
        for name in files:
            path, (size, digest) = inside(self._folder, name), listing["files"][name]
            if not (path.is_file() and digest_of(path) == digest):
                remote = RemoteFile(f"{listing['folder']}/{name}", size, digest)
                download(host.connection, remote, path)
        for name in links:
            make_link(self._folder, name, listing["links"][name])
        for name in removed:
            inside(self._folder, name).unlink(missing_ok=True)
        return files + links + removed

    def _pass_round(self, readers: Sequence[Host]) -> dict[str, str]:
        """Returns the links among them."""
        self._recorder.record("phase", phase="copying outputs to all hosts")
        for host in self.writers:
            if host.is_reachable:
                self._fleet.result_of(in_background(self.fetch_from, host))
            else:
                problem = f"{host.name} is away, so the script goes on without what it wrote there"
                self._warn(f"{problem} since its last start")
        paths = self._paths or ["."]
        names = {name for name in files_in(self._folder) if is_within(name, paths)}
        has = {host: self._listings.get(host.name, {}).get("has", ()) for host in readers}
        lacking = {host: frozenset(names.difference(has[host])) for host in readers}
        trees = {each: Tree(self._folder, each) for each in set(lacking.values())}
        self._fleet.each(lambda host: trees[lacking[host]].ship(host.connection, CODE), readers)
        links = (path for path in self._folder.rglob("*") if path.is_symlink())
        return {path.relative_to(self._folder).as_posix(): os.readlink(path) for path in links}

    def _warn_of_kept(self, host: Host, names: list[str]) -> None:
        why = "" if self._paths else f", more than {format_size(UNASKED_BYTES)},"
        self._warn(
            f"the script wrote {', '.join(names[:3])}{' and more' if names[3:] else ''}{why} on "
            f"{host.name}; that stays in ~/.cache/dlctl/agents/{host.agent_name}/left/code until "
            "`dlctl clean`, or `--resume` takes it up. Name what you want with --outputs"
        )

    def _warn(self, text: str) -> None:
        self._recorder.record("warning", text=text)
