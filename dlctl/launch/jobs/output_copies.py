"""Has each host copy a script's outputs to the next, and finds the copy of a host that was lost."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dlctl.errors import HostError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.protocol import script_rpc
from dlctl.protocol.file_tree import parents_of
from dlctl.protocol.output_names import is_log, numbers_in, pattern_of


class FoundCopy(NamedTuple):
    """The copy of a lost host's outputs, which `holder` has in `folder`."""

    holder: Host
    folder: str
    listing: script_rpc.OutputCopy


def start_copying(
    fleet: Fleet, hosts: Sequence[Host], addresses: Mapping[str, str], paths: list[str]
) -> None:
    """Join the hosts in a ring. Call this just before the script starts."""
    token = secrets.token_hex(8)
    next_host = dict(zip(hosts, [*hosts[1:], hosts[0]], strict=True))

    def connect(host: Host) -> None:
        peer, address = next_host[host], addresses[next_host[host].name]
        port = peer.client.call(
            script_rpc.ReceiveCopies(source=host.name, address=address, token=token)
        )
        host.client.call(script_rpc.SendCopies(paths=paths, peer=(address, port), token=token))

    fleet.for_each(connect, hosts)


def find_copy(source: str, generation: int, hosts: Iterable[Host]) -> FoundCopy | None:
    """Return the copy of what `source` wrote in this generation, if one of the hosts has it."""
    for host in (host for host in hosts if host.is_reachable):
        with contextlib.suppress(HostError):  # the agent of an older release has no such call
            found = host.client.call(script_rpc.FindCopy(source=source))
            if found and found[1]["attempt"]["generation"] == generation:
                return FoundCopy(host, *found)
    return None


def incomplete_checkpoints(
    new: Collection[str], present: Collection[str], copied: Collection[str], lost_ranks_first: bool
) -> set[str]:
    """Return a surviving host's checkpoints that lack the part which a lost host wrote.

    `present` are the survivor's outputs, and `new` are those that it has made since the script
    started. `copied` are the names in the copy of the lost host's outputs. `lost_ranks_first` says
    that the lost host had the lower ranks, and so wrote the main part of each checkpoint.
    """
    newest: dict[str, str] = {}
    for name in sorted(filter(numbers_in, copied), key=numbers_in):
        newest[pattern_of(name)] = name
    contents, copied_contents = _contents_of_folders(present), _contents_of_folders(copied)
    numbered, incomplete = {(pattern_of(name), numbers_in(name)) for name in present}, set()
    for name in (name for name in new if numbers_in(name) and not is_log(name)):
        if (last := newest.get(pattern_of(name))) is None:
            is_incomplete = lost_ranks_first and name in contents  # it never copied one
        elif name in copied or numbers_in(name) <= numbers_in(last):
            is_incomplete = False
        elif last in copied_contents and copied_contents[last] <= contents.get(name, set()):
            is_incomplete = False  # every host writes whole checkpoints
        elif (pattern_of(last), numbers_in(last)) in numbered:
            is_incomplete = True  # both wrote into step-10, so both wrote into step-20
        else:  # A file's number is then a rank, as in rng_state_1.pth.
            is_incomplete = lost_ranks_first and name in contents
        if is_incomplete:
            incomplete.add(name)
    return {name for name in incomplete if incomplete.isdisjoint(parents_of(name))}


def _contents_of_folders(names: Collection[str]) -> dict[str, set[str]]:
    contents: dict[str, set[str]] = {}
    for name in names:
        for folder in parents_of(name):
            contents.setdefault(folder, set()).add(name.removeprefix(folder))
    return contents
