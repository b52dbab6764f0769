"""Has a host build the environment that it lacks, around the torch that it has."""

from __future__ import annotations

import functools
import importlib.util
import re
import shlex
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

from dlctl.agent.probe.torch_builds import version_numbers
from dlctl.errors import HostError
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.bootstrap import PYTHON_HINT
from dlctl.hosts.environment.requirements import is_torch
from dlctl.hosts.environment.torch_selection import check_torch_is_recent
from dlctl.hosts.environment.torch_versions import (
    COMPANIONS,
    as_released,
    companion_versions,
    exact_pin,
)
from dlctl.hosts.host import Host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol.frames import JsonObject

INSTALL_SECONDS = 4 * 3600  # CUDA's libraries, on a slow line
_TELL_SECONDS = 1.0


def check_installable(host: Host) -> None:
    check_torch_is_recent(host)
    if not host.requirements.may_install and (lacking := host.requirements.missing(host.facts)):
        python = host.facts["python"]
        raise HostError(
            f"{host.name}: {python} lacks {', '.join(lacking)}, and environment.install is false",
            f"install there with: {shlex.join([python, '-m', 'pip', 'install', *lacking])}",
            f"or {PYTHON_HINT}",
            host=host.name,
        )


def install(host: Host, torch: str | None, say: Callable[[str], None]) -> None:
    """Installs what the host lacks. `torch` is the version to take if it needs one.

    There are two layers, so that a change in the requirements does not install torch again.
    """
    check_installable(host)
    outfit = host.requirements
    if outfit.missing_libraries(host.facts):
        _extend(host, _library_order(host, torch), say)
        check_torch_is_recent(host)
    if outfit.missing_user_packages(host.facts):
        lines = [line for line in outfit.lines if not is_torch(line)]
        _extend(host, _order_around_torch(host, lines) | {"local": outfit.local_digest}, say)


def _library_order(host: Host, torch: str | None) -> JsonObject:
    outfit, facts = host.requirements, host.facts
    lines = [line.partition(" --hash")[0] for line in outfit.missing_libraries(facts)]
    if "numpy" not in (*facts["packages"], *outfit.libraries):
        lines.append("numpy")  # torch complains at each import without it
    if host.keeps_torch:
        return _order_around_torch(host, [*outfit.source_lines(), *lines])
    has_url = any(each.url for each in outfit.requirements_of("torch", facts))
    if torch and not has_url and not exact_pin(outfit.specifier_of("torch", facts)):
        lines = [f"torch=={torch}", *(line for line in lines if not is_torch(line))]
    # The host's torchvision and torchaudio would fail beside a new torch, so they come anew too.
    matching = companion_versions(torch) if torch else dict.fromkeys(COMPANIONS, "")
    lines += [name + wanted for name, wanted in matching.items() if name in facts["packages"]]
    # The host's other packages may be compiled against numpy 1.
    has_numpy_1 = version_numbers(facts["packages"].get("numpy", ""))[:1] == (1,)
    return {
        "lines": [*outfit.source_lines(), *lines],
        "constraints": ["numpy<2"] if has_numpy_1 else [],
        "kept": {},
        "installs_torch": True,
    }


def _order_around_torch(host: Host, lines: list[str]) -> JsonObject:
    """An order that leaves torch as it is, and holds torchvision and torchaudio to it."""
    torch, kept, wanted = host.facts["torch"], {}, {}
    if torch:
        found = {"torch": torch, **host.requirements.kept_companions(host.facts)}
        kept = {name: as_released(version) for name, version in found.items()}
        wanted = companion_versions(torch) | {name: f"=={each}" for name, each in kept.items()}
    constraints = [name + specifier for name, specifier in wanted.items()]
    return {"lines": lines, "constraints": constraints, "kept": kept, "installs_torch": False}


def _extend(host: Host, order: JsonObject, say: Callable[[str], None]) -> None:
    connection, pip = host.client, None
    if "pip" not in host.facts["packages"]:
        _pip_tree().ship_to_cache(connection)
        pip = _pip_tree().digest
    reply = connection.call_async("install", order=order, pip=pip, variables=host.variables)
    named = [line.partition(" --")[0] for line in order["lines"] if line[0] != "-"]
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
        pin_hint = ""
        if order["kept"] and re.search(r"\btorch(vision|audio)? ?[=<>~(]", error.reason):
            pin_hint = (
                f"its torch {host.facts['torch']} is kept; if they need another, pin that too"
            )
        raise HostError(
            f"{host.name}: cannot install {what}",
            "check the requirements, and that pip or uv reaches a package index from there",
            pin_hint,
            f"or install them yourself, and {PYTHON_HINT}",
            host=host.name,
            traceback=error.reason,
        ) from None
    host.probe()


@functools.cache
def _pip_tree() -> FileManifest:
    """For a Python that comes without, as Debian's does."""
    found = importlib.util.find_spec("pip")
    assert found and found.origin, "pip is one of dlctl's dependencies"
    package = Path(found.origin).parent
    paths = (p for p in package.rglob("*") if p.is_file() and p.suffix not in (".pyc", ".exe"))
    return FileManifest(
        package.parent, (path.relative_to(package.parent).as_posix() for path in paths)
    )
