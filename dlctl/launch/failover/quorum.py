"""The rules by which a run never has two supervisors that can both start a generation.

They are Raft's. A supervisor needs the votes of a quorum of the standby hosts, and continues from
the newest journal among them. It starts a generation only once a quorum has that in its journal.
Each generation names new standby hosts, and until it runs, the old ones have a say too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from dlctl.protocol.failover import JournalHead, JournalStatus

MAX_STANDBYS = 5

Standbys = Sequence[Sequence[str]]
"""The sets of standby hosts, in each of which a supervisor needs a quorum."""


def choose_standbys(hosts: Sequence[str]) -> list[str]:
    """Pick a generation's standby hosts. They are spread out, as neighbours may share a rack."""
    count = min(len(hosts), MAX_STANDBYS)
    return [hosts[number * len(hosts) // count] for number in range(count)]


def has_quorum(standbys: Standbys, hosts: Collection[str], *, is_launcher: bool) -> bool:
    """Return whether these hosts are more than half of each set. The launcher breaks a tie."""
    return all(2 * len(set(each) & set(hosts)) + is_launcher > len(each) for each in standbys)


def joined(*all_standbys: Standbys) -> list[list[str]]:
    sets = (tuple(each) for standbys in all_standbys for each in standbys)
    return [list(each) for each in dict.fromkeys(sets)]


def last_term(head: JournalHead) -> int:
    return head["segments"][-1][0]


def newest_journal(statuses: Mapping[str, JournalStatus]) -> tuple[str, JournalHead] | None:
    """Return the host whose journal has the newest supervisor and the most of its events."""
    heads = [(host, status["head"]) for host, status in statuses.items() if status["head"]]
    return max(heads, key=lambda each: tuple(each[1]["segments"][-1]), default=None)


def next_term(statuses: Mapping[str, JournalStatus], known_term: int = 0) -> int:
    votes = (status["vote"] for status in statuses.values())
    return max([known_term, *(vote["term"] for vote in votes if vote)]) + 1


def host_can_win(statuses: Mapping[str, JournalStatus]) -> bool:
    """Return whether the votes of these hosts would make a host the supervisor."""
    newest = newest_journal(statuses)
    return newest is not None and has_quorum(newest[1]["standbys"], statuses, is_launcher=False)


def standbys_for_launcher(
    statuses: Mapping[str, JournalStatus], recorded: Standbys, launcher_term: int
) -> list[list[str]]:
    """Return the standby hosts that the launcher needs, whose own record has `recorded`.

    Half of a set is enough for the launcher, so the other half may not know its last generation.
    """
    if not (newest := newest_journal(statuses)):
        return joined(recorded)
    is_newer = last_term(newest[1]) > launcher_term
    return joined([] if is_newer else recorded, newest[1]["standbys"])
