"""Has a host build the environment that it lacks, and sees that all hosts have one torch."""

from __future__ import annotations

import functools
import importlib.util
import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from pathlib import Path

from dlctl.agent import probe
from dlctl.errors import HostError
from dlctl.hosts.bootstrap import PYTHON_HINT
from dlctl.hosts.connection import CallFailed
from dlctl.hosts.host import Host
from dlctl.hosts.outfit import is_torch, release_of
from dlctl.hosts.tree import Tree

INSTALL_SECONDS = 4 * 3600  # CUDA's libraries, on a slow line
_TELL_SECONDS = 1.0


def check_installable(host: Host) -> None:
    if not host.outfit.may_install and (lacking := host.outfit.lacking(host.facts)):
        python = host.facts["python"]
        raise HostError(
            f"{host.name}: {python} lacks {', '.join(lacking)}, and environment.install is false",
            f"install there with: {shlex.join([python, '-m', 'pip', 'install', *lacking])}",
            f"or {PYTHON_HINT}",
            host=host.name,
        )


def keeps_its_torch(host: Host) -> bool:
    return not any(map(is_torch, host.outfit.lacking_libraries(host.facts)))


def usual_torch(hosts: Sequence[Host]) -> str | None:
    """The version for a host that has none: that of most others, or else the launcher's."""
    versions = Counter(host.facts["torch"] for host in hosts if keeps_its_torch(host))
    version = versions.most_common(1)[0][0] if versions else probe.torch_build().get("version")
    return version and version.partition("+")[0]


def install(host: Host, torch: str | None, say: Callable[[str], None]) -> None:
    """In two layers, so that a change in the requirements does not install torch again."""
    check_installable(host)
    outfit = host.outfit
    if outfit.lacking_libraries(host.facts):
        lines = outfit.library_lines(host.facts, torch)
        _extend(host, lines, "", keeps_torch=keeps_its_torch(host), say=say)
    if outfit.lacking_requirements(host.facts):
        _extend(host, list(outfit.requirements), outfit.local_digest, keeps_torch=True, say=say)


def check_one_torch(hosts: Sequence[Host]) -> list[str]:
    """Raises where their releases differ. Returns a warning where only their builds do."""
    holders: dict[str, list[str]] = {}
    for host in (host for host in hosts if host.facts["torch"]):
        holders.setdefault(host.facts["torch"], []).append(host.name)
    found = "; ".join(f"{version} on {', '.join(names[:5])}" for version, names in holders.items())
    if len(set(map(release_of, holders))) > 1:
        newest = max(holders, key=release_of).partition("+")[0]
        raise HostError(
            f"the hosts' torch versions differ: {found}",
            f"give them all one with --set 'environment.requirements=[torch=={newest}]'",
            f"or {PYTHON_HINT}",
            host=holders[min(holders, key=release_of)][0],
        )
    return [f"the hosts' torch builds differ: {found}"] if len(holders) > 1 else []


def _extend(
    host: Host, lines: list[str], local: str, *, keeps_torch: bool, say: Callable[[str], None]
) -> None:
    connection, pip = host.connection, None
    if "pip" not in host.facts["packages"]:
        _pip_tree().shelve(connection)
        pip = _pip_tree().digest
    order = {"lines": lines, "local": local, "keeps_torch": keeps_torch}
    reply = connection.ask("install", order=order | {"variables": host.variables}, pip=pip)
    named = [line.partition(" --")[0] for line in lines if line[0] != "-"]
    what = (", ".join(named[:5]) or "the requirements") + (
        f" and {len(named) - 5} more" if named[5:] else ""
    )
    deadline, told = time.monotonic() + INSTALL_SECONDS, None
    try:
        while not wait([reply], _TELL_SECONDS).done:
            if time.monotonic() > deadline:
                raise CallFailed(host.name, "install", f"not done in {INSTALL_SECONDS} s", None)
            if told is None:
                say(f"{host.name}: installing {what}")
            if told != (told := connection.call("install_progress")) and told:
                say(f"{host.name}: {told[:200]}")
        reply.result()
    except CallFailed as error:
        raise HostError(
            f"{host.name}: cannot install {what}",
            "check the requirements, and that pip or uv reaches a package index from there",
            f"or install them yourself, and {PYTHON_HINT}",
            host=host.name,
            traceback=error.reason,
        ) from None
    host.probe()


@functools.cache
def _pip_tree() -> Tree:
    """For a Python that comes without, as Debian's does."""
    found = importlib.util.find_spec("pip")
    assert found and found.origin, "pip is one of dlctl's dependencies"
    package = Path(found.origin).parent
    paths = (p for p in package.rglob("*") if p.is_file() and p.suffix not in (".pyc", ".exe"))
    return Tree(package.parent, (path.relative_to(package.parent).as_posix() for path in paths))
