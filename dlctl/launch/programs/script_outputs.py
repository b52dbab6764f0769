"""Carries what a script writes: between hosts before a restart, and into the run folder."""

from __future__ import annotations

from collections.abc import Sequence

from dlctl.agent.files import digest_of, inside
from dlctl.agent.folders import CODE
from dlctl.agent.frames import Message
from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.host import Host
from dlctl.hosts.transfer import RemoteFile, download
from dlctl.hosts.tree import Tree, files_in, is_within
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

    def begin_generation(self) -> None:
        self._listings = {}

    def fetch_from(self, host: Host) -> None:
        """To be called in rank order."""
        if host.name in self._listings:
            return
        listing = host.connection.call("list_written", paths=self._paths, most_bytes=UNASKED_BYTES)
        listing = listing or {"folder": CODE, "files": {}, "others": []}
        taken = {name for each in self._listings.values() for name in each["files"]}
        try:
            for name, (size, digest) in listing["files"].items():
                path = inside(self._folder, name)
                if name not in taken and not (path.is_file() and digest_of(path) == digest):
                    remote = RemoteFile(f"{listing['folder']}/{name}", size, digest)
                    download(host.connection, remote, path)
        except ValueError as error:
            raise HostError(f"{host.name} sent a file's name that is refused: {error}") from None
        except OSError as error:
            hint = "check the space and permissions there"
            raise TrainingError(f"cannot write to {self._folder}: {error.strerror}", hint) from None
        self._listings[host.name] = listing | {"counted": listing["files"].keys() - taken}

    def pass_round(self, writers: Sequence[Host], readers: Sequence[Host]) -> None:
        """So that every rank goes on from the same files."""
        if not self._paths:
            if len(readers) > 1:
                self._warn("with no --outputs, each host goes on from the files that it has itself")
            return
        self._recorder.record("phase", phase="copying outputs to all hosts")
        for host in writers:
            self._fleet.result_of(in_background(self.fetch_from, host))
        names = {name for name in files_in(self._folder) if is_within(name, self._paths)}
        lacking = {host: frozenset(names - self._already_on(host)) for host in readers}
        trees = {each: Tree(self._folder, each) for each in set(lacking.values())}
        self._fleet.each(lambda host: trees[lacking[host]].ship(host.connection, CODE), readers)

    def bring_home(self, writers: Sequence[Host]) -> set[str]:
        """Returns the hosts whose working directories can go."""
        emptied = set(self._fleet.hosts)
        for host in writers:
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
            if listing["others"] and len(absent) == len(self._paths):
                emptied.discard(name)
                self._warn_of_kept(self._fleet.hosts[name], listing["others"])
        return emptied

    def _already_on(self, host: Host) -> set[str]:
        """Those that were fetched from its present working directory."""
        listing = self._listings.get(host.name)
        return listing["counted"] if listing and listing["folder"] == CODE else set()

    def _warn_of_kept(self, host: Host, names: list[str]) -> None:
        why = "" if self._paths else f", more than {format_size(UNASKED_BYTES)},"
        self._warn(
            f"the script wrote {', '.join(names[:3])}{' and more' if names[3:] else ''}{why} on "
            f"{host.name}; that stays in ~/.cache/dlctl/agents/{host.agent_name}/left/code until "
            "`dlctl clean`. Name what you want with --outputs"
        )

    def _warn(self, text: str) -> None:
        self._recorder.record("warning", text=text)
