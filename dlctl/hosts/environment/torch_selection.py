"""Checks that the hosts' torch builds work together, and chooses one for hosts that need it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from dlctl.agent.probe.gpu_support import first_unusable_reason
from dlctl.agent.probe.nvidia_smi import Gpu
from dlctl.agent.probe.torch_builds import (
    OLDEST_TORCH,
    PYPI_BUILDS,
    TorchBuild,
    base_version,
    installed_build,
    pypi_build,
    release_of,
    version_numbers,
)
from dlctl.errors import HostError, combine_errors
from dlctl.hosts.bootstrap import PYTHON_HINT
from dlctl.hosts.environment.torch_versions import companion_versions, exact_pin, satisfies
from dlctl.hosts.host import Host
from dlctl.spec.placement.resources import CPU_HINT

_CUSTOM_BUILD_HINT = (
    "install a build that suits it there, or put the `--index-url` of such builds in "
    "environment.requirements"
)
_FIRST_TORCH_FOR_PYTHON = {(3, 14): (2, 9)}


def check_torch_is_recent(host: Host) -> None:
    """Refuse a torch that is too old for dlctl. It is not replaced unless the user asks."""
    oldest, found = host.requirements.libraries.get("torch"), host.facts["torch"]
    if oldest and found and host.keeps_torch and release_of(found) < oldest:
        raise HostError(
            f"{host.name}: {host.facts['python']} has torch {found}, "
            f"and dlctl needs {'.'.join(map(str, oldest))} or newer",
            _pin_hint("have dlctl install a newer one beside it", [host], [host.name]),
            f"upgrade it there, or {PYTHON_HINT}",
            host=host.name,
        )


def choose_torch(
    hosts: Sequence[Host], gpu_hosts: Collection[str] | None, *, distributed: bool = True
) -> str | None:
    """Return the version to install on the hosts that need a torch, or raise if none would work.

    Return None if no host needs a torch, or if only the installer can resolve the user's
    requirement. `gpu_hosts` names the hosts that must be able to use their GPUs. If it is None, a
    build that suits all GPUs is preferred, but not required.
    """
    need_torch = [host for host in hosts if not host.keeps_torch]
    peers = [host for host in hosts if host.keeps_torch and host.torch_build]
    check_builds_match(
        hosts, {host.name: host.torch_build for host in peers}, gpu_hosts, distributed=distributed
    )
    if not need_torch:
        return None
    requirements = need_torch[0].requirements
    versions = _allowed_versions(need_torch[0], peers)
    oldest = requirements.libraries.get("torch", ())
    if versions and release_of(versions[0]) < oldest:
        raise HostError(
            f"{need_torch[0].name}: environment.requirements asks for torch {versions[0]}, "
            f"and dlctl needs {'.'.join(map(str, oldest))} or newer",
            "pin a newer release, or leave torch out of the requirements",
            host=need_torch[0].name,
        )
    # A build from another index or a URL can be checked only after it has been installed.
    is_from_pypi = not requirements.has_custom_source()
    to_check = [h for h in need_torch if gpu_hosts is None or h.name in gpu_hosts]
    suitable = [v for v in versions if not any(_incompatibility(v, host) for host in to_check)]
    if versions and not suitable and gpu_hosts is not None and is_from_pypi:
        incompatible = [host for host in to_check if _incompatibility(versions[0], host)]
        raise combine_errors(
            [
                _no_suitable_build_error(h, versions[0], hosts, peers, gpu_hosts)
                for h in incompatible
            ]
        )
    version = next(iter(suitable or versions), None)
    if version and is_from_pypi:
        builds = {
            h.name: _expected_build(version, h) if h in need_torch else h.torch_build for h in hosts
        }
        check_builds_match(hosts, builds, gpu_hosts, distributed=distributed)
    return version


def check_builds_match(
    hosts: Sequence[Host],
    builds: Mapping[str, TorchBuild | None],
    gpu_hosts: Collection[str] | None,
    *,
    distributed: bool = True,
) -> list[str]:
    """Raise if these builds cannot work together, and return a warning if they only differ.

    Builds have to match only if the hosts use torch.distributed, which serving replicas do not.
    """
    known = {name: build for name, build in builds.items() if build}
    versions = {name: build.version for name, build in known.items()}
    differ = len(set(versions.values())) > 1
    warnings = [f"the hosts' torch builds differ: {_group_by_value(versions)}"] if differ else []
    if not distributed:
        return warnings
    with_gpus = [h.name for h in hosts if h.name in (gpu_hosts or ()) and _gpus_to_use(h)]

    def refuse(problem: str, names: Iterable[str], describe: Callable[[TorchBuild], str]) -> None:
        oldest_host = min(names := list(names), key=lambda name: release_of(known[name].version))
        raise HostError(
            f"{problem}: {_group_by_value({name: describe(known[name]) for name in names})}",
            _pin_hint("give them all one", hosts, gpu_hosts or ()),
            f"install the same build on each, or {PYTHON_HINT}",
            host=oldest_host,
        )

    if len({release_of(build.version) for build in known.values()}) > 1:
        refuse("the hosts' torch versions differ", known, lambda build: build.version)
    on_amd = [name for name in known if name in (gpu_hosts or ()) and known[name].rocm]
    on_nvidia = [name for name in with_gpus if name in known and known[name].cuda]
    if on_amd and on_nvidia:
        problem = "CUDA and ROCm builds of torch cannot train together"
        refuse(problem, [*on_amd, *on_nvidia], lambda build: f"{build.version} ({build.backend})")
    with_nccl = [name for name in on_nvidia if known[name].nccl]
    if len({known[name].nccl for name in with_nccl}) > 1:
        problem = "the hosts' torch builds have different versions of NCCL, which it refuses"
        refuse(problem, with_nccl, lambda build: f"{build.version} with NCCL {build.nccl}")
    return warnings


def _allowed_versions(host: Host, peers: Sequence[Host]) -> list[str]:
    """Return the versions that the user's requirements and the peers' torch allow, best first."""
    requirements = host.requirements
    wanted = requirements.specifier_of("torch", host.facts)
    if pin := exact_pin(wanted):
        return [pin]
    if any(each.url for each in requirements.requirements_of("torch", host.facts)):
        return []
    if peers:
        installed = (base_version(build.version) for peer in peers if (build := peer.torch_build))
        usual = Counter(installed).most_common(1)[0][0]
        return [usual] if satisfies(usual, wanted) else []
    versions = [v for v in _releases_by_preference() if satisfies(v, wanted)]
    if not versions and requirements.libraries.get("torch"):
        # The user may want a release that is too old. Find it, so that the error can name it.
        return [v for minor in range(5, -1, -1) if satisfies(v := f"2.{minor}.1", wanted)]
    return [v for v in versions if _suits_pinned_companions(v, host)] or versions


def _releases_by_preference() -> list[str]:
    """Return PyPI's releases, nearest to the launcher's first, as the memory check uses that."""
    versions = [row.version for row in reversed(PYPI_BUILDS)]
    launcher_build = installed_build()
    if not launcher_build or release_of(launcher_build.version) < OLDEST_TORCH:
        return versions
    major, minor = release_of(launcher_build.version)
    versions.sort(key=lambda v: (major - release_of(v)[0], abs(minor - release_of(v)[1])))
    is_release = launcher_build.version.partition("+")[0] == base_version(launcher_build.version)
    return (
        list(dict.fromkeys([base_version(launcher_build.version), *versions]))
        if is_release
        else versions
    )


def _suits_pinned_companions(version: str, host: Host) -> bool:
    from packaging.specifiers import SpecifierSet

    return all(
        satisfies(pin, SpecifierSet(matching))
        for name, matching in companion_versions(version).items()
        if (pin := exact_pin(host.requirements.specifier_of(name, host.facts)))
    )


def _expected_build(version: str, host: Host) -> TorchBuild:
    """Return the build that this version would install. A tag like +cu126 names its CUDA."""
    usual = pypi_build(base_version(version), host.facts["markers"]["platform_machine"])
    if tag := re.search(r"\+cu(\d+)(\d)$", version):
        cuda = f"{tag[1]}.{tag[2]}"
        return usual._replace(version=version) if cuda == usual.cuda else TorchBuild(version, cuda)
    return TorchBuild(version) if "+" in version else usual


def _gpus_to_use(host: Host) -> list[Gpu]:
    listed = host.settings.devices
    return [gpu for name, gpu in host.gpu_report.gpus.items() if not listed or name in listed]


def _incompatibility(version: str, host: Host) -> str | None:
    """Return why this version would not work on the host, or None if it would."""
    python = release_of(host.facts["python_version"])
    first = max((t for p, t in _FIRST_TORCH_FOR_PYTHON.items() if p <= python), default=())
    if release_of(version) < first:
        return f"torch {version} has no build for its Python {host.facts['python_version']}"
    return first_unusable_reason(
        _expected_build(version, host), host.gpu_report, _gpus_to_use(host)
    )


def _no_suitable_build_error(
    host: Host,
    version: str,
    hosts: Sequence[Host],
    peers: Sequence[Host],
    gpu_hosts: Collection[str],
) -> HostError:
    if host.requirements.specifier_of("torch", host.facts):
        problem = "the torch that environment.requirements asks for would not work there"
    elif peers:
        problem = f"it needs the torch release of {peers[0].name}, which would not work there"
    else:
        problem = "no torch release from PyPI suits it" + (" and its peers" if hosts[1:] else "")
    return HostError(
        f"{host.name}: {problem}: {_incompatibility(version, host)}",
        _pin_hint("take a release that suits all hosts", hosts, gpu_hosts),
        _CUSTOM_BUILD_HINT,
        CPU_HINT,
        host=host.name,
    )


def _pin_hint(action: str, hosts: Sequence[Host], gpu_hosts: Collection[str]) -> str:
    """Return a hint with the flag that gives all hosts one suitable release, or an empty string."""
    installed = {base_version(host.facts["torch"]) for host in hosts if host.facts["torch"]}
    candidates = [v for v in _releases_by_preference() if v not in installed]
    if len(set(map(release_of, installed))) > 1:  # the hosts that have the newest can keep it
        candidates.insert(0, max(installed, key=version_numbers))
    for version in candidates:
        incompatible = (_incompatibility(version, host) for host in hosts if host.name in gpu_hosts)
        if release_of(version) >= OLDEST_TORCH and not any(incompatible):
            return f"{action}: --set 'environment.requirements=[torch=={version}]'"
    return ""


def _group_by_value(descriptions: Mapping[str, str]) -> str:
    """Group hosts by their descriptions, as in `2.6.0 on a, b; 2.8.0 on c`."""
    hosts_with = defaultdict(list)
    for name, description in descriptions.items():
        hosts_with[description].append(name)
    return "; ".join(f"{text} on {', '.join(names[:5])}" for text, names in hosts_with.items())
