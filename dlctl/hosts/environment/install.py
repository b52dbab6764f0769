"""Installs the packages that a host lacks, while keeping the torch that the host has."""

from __future__ import annotations

import functools
import importlib.util
import logging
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
from dlctl.hosts.environment.requirements import SUPERVISOR_LIBRARIES, is_torch
from dlctl.hosts.environment.torch_selection import check_torch_is_recent
from dlctl.hosts.environment.torch_versions import (
    COMPANIONS,
    as_released,
    companion_versions,
    exact_pin,
)
from dlctl.hosts.host import Host
from dlctl.hosts.sync.manifest import FileManifest
from dlctl.protocol import rpc
from dlctl.protocol.rpc import InstallSpec

logger = logging.getLogger(__name__)

INSTALL_SECONDS = 4 * 3600  # enough to download CUDA's libraries over a slow link
_PROGRESS_SECONDS = 1.0


def check_installable(host: Host) -> None:
    """Raise HostError if the host's torch is too old, or it lacks what may not be installed."""
    check_torch_is_recent(host)
    if not host.requirements.may_install and (missing := host.missing_packages):
        python = host.facts["python"]
        raise HostError(
            f"{host.name}: {python} lacks {', '.join(missing)}, and environment.install is false",
            f"install there with: {shlex.join([python, '-m', 'pip', 'install', *missing])}",
            f"or {PYTHON_HINT}",
            host=host.name,
        )


def install(host: Host, torch_version: str | None, on_progress: Callable[[str], None]) -> None:
    """Install what the host lacks. `torch_version` is the version to use if it needs a torch.

    torch and dlctl's libraries go in one virtual environment, and the user's packages in a second
    on top of it. That way, a change in the requirements does not install torch again.
    """
    check_installable(host)
    requirements = host.requirements
    if requirements.missing_libraries(host.facts):
        _install_layer(host, _libraries_spec(host, torch_version), on_progress)
        check_torch_is_recent(host)
    if requirements.missing_user_packages(host.facts):
        lines = [line for line in requirements.lines if not is_torch(line)]
        spec = _spec_keeping_torch(host, lines)
        spec["local"] = requirements.local_digest
        _install_layer(host, spec, on_progress)


def install_for_supervisor(host: Host) -> None:
    """Install what a supervisor needs and a script's host may lack. The tasks do not see it."""
    versions = host.facts["packages"]
    missing = [
        f"{name}>={'.'.join(map(str, oldest))}"
        for name, oldest in SUPERVISOR_LIBRARIES.items()
        if name not in host.requirements.libraries
        and version_numbers(versions.get(name.replace(".", "-"), "0")) < oldest
    ]
    if not missing:
        return
    command = shlex.join([host.facts["python"], "-m", "pip", "install", *missing])
    hint = f"run {command} there, or set recovery.failover: false"
    error = HostError(f"{host.name} lacks {' and '.join(missing)}", hint, host=host.name)
    if not host.requirements.may_install:
        raise error
    lines = [*host.requirements.source_lines(), *missing]
    spec: InstallSpec = {"lines": lines, "constraints": [], "kept": {}, "installs_torch": False}
    try:
        pip, variables = _ship_pip(host), host.variables
        host.client.call(
            rpc.InstallPackages(spec=spec, pip=pip, variables=variables, for_supervisor=True)
        )
    except HostError as failure:
        logger.info("%s", failure.message)
        raise error from None


def _libraries_spec(host: Host, torch_version: str | None) -> InstallSpec:
    """Return the spec that installs dlctl's libraries and, if the host needs one, a torch."""
    requirements, facts = host.requirements, host.facts
    lines = [line.partition(" --hash")[0] for line in requirements.missing_libraries(facts)]
    if "numpy" not in (*facts["packages"], *requirements.libraries):
        lines.append("numpy")  # without it, torch warns on every import
    if host.keeps_torch:
        return _spec_keeping_torch(host, [*requirements.source_lines(), *lines])
    has_url = any(each.url for each in requirements.requirements_of("torch", facts))
    if torch_version and not has_url and not exact_pin(requirements.specifier_of("torch", facts)):
        lines = [f"torch=={torch_version}", *(line for line in lines if not is_torch(line))]
    # The host's torchvision and torchaudio would fail with the new torch, so they are replaced too.
    companions = (
        companion_versions(torch_version) if torch_version else dict.fromkeys(COMPANIONS, "")
    )
    lines += [name + wanted for name, wanted in companions.items() if name in facts["packages"]]
    # The host's other packages may be compiled against numpy 1.
    has_numpy_1 = version_numbers(facts["packages"].get("numpy", ""))[:1] == (1,)
    return {
        "lines": [*requirements.source_lines(), *lines],
        "constraints": ["numpy<2"] if has_numpy_1 else [],
        "kept": {},
        "installs_torch": True,
    }


def _spec_keeping_torch(host: Host, lines: list[str]) -> InstallSpec:
    """Return a spec that keeps the host's torch, and makes torchvision and torchaudio match it."""
    torch, kept, specifiers = host.facts["torch"], {}, {}
    if torch:
        installed = {"torch": torch, **host.requirements.kept_companions(host.facts)}
        kept = {name: as_released(version) for name, version in installed.items()}
        pins = {name: f"=={version}" for name, version in kept.items()}
        specifiers = companion_versions(torch) | pins
    constraints = [name + specifier for name, specifier in specifiers.items()]
    return {"lines": lines, "constraints": constraints, "kept": kept, "installs_torch": False}


def _install_layer(host: Host, spec: InstallSpec, on_progress: Callable[[str], None]) -> None:
    """Build one virtual environment on top of the host's present one, and probe the host again."""
    client, pip_digest = host.client, _ship_pip(host)
    names = [line.partition(" --")[0] for line in spec["lines"] if line[0] != "-"]
    packages = ", ".join(names[:5]) or "the requirements"
    packages += f" and {len(names) - 5} more" if names[5:] else ""
    logger.info(
        "%s: installing %s, constrained by %s", host.name, spec["lines"], spec["constraints"]
    )
    reply = client.call_async(
        rpc.InstallPackages(spec=spec, pip=pip_digest, variables=host.variables)
    )
    deadline, last_line = time.monotonic() + INSTALL_SECONDS, None
    try:
        # A cached environment is ready at once, and then the user is told nothing.
        while not wait([reply], _PROGRESS_SECONDS).done:
            if time.monotonic() > deadline:
                raise CallFailed(host.name, "install", f"not done in {INSTALL_SECONDS} s", None)
            if last_line is None:
                on_progress(f"{host.name}: installing {packages}")
            line = client.call(rpc.ReadInstallProgress())
            if line and line != last_line:
                on_progress(f"{host.name}: {line[:200]}")
            last_line = line
        reply.result()
    except CallFailed as error:
        pin_hint = ""
        if spec["kept"] and re.search(r"\btorch(vision|audio)? ?[=<>~(]", error.reason):
            pin_hint = (
                f"its torch {host.facts['torch']} is kept; if they need another, pin that too"
            )
        raise HostError(
            f"{host.name}: cannot install {packages}",
            "check the requirements, and that pip or uv reaches a package index from there",
            pin_hint,
            f"or install them yourself, and {PYTHON_HINT}",
            host=host.name,
            traceback=error.reason,
        ) from None
    host.probe()


def _ship_pip(host: Host) -> str | None:
    """Ship pip if the host has none, and then return its digest."""
    if "pip" in host.facts["packages"]:
        return None
    _pip_manifest().ship_to_cache(host.client)
    return _pip_manifest().digest


@functools.cache
def _pip_manifest() -> FileManifest:
    """Return the launcher's pip, to ship to a Python that comes without one, as Debian's does."""
    module = importlib.util.find_spec("pip")
    assert module and module.origin, "pip is one of dlctl's dependencies"
    package = Path(module.origin).parent
    paths = (p for p in package.rglob("*") if p.is_file() and p.suffix not in (".pyc", ".exe"))
    names = (path.relative_to(package.parent).as_posix() for path in paths)
    return FileManifest(package.parent, names)
