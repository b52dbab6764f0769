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

_OWN_BUILD_HINT = (
    "install a build that suits it there, or put the `--index-url` of such builds in "
    "environment.requirements"
)
_FIRST_TORCH_FOR_PYTHON = {(3, 14): (2, 9)}


def check_torch_is_recent(host: Host) -> None:
    """Refuses a torch that is too old for dlctl's code. It is not replaced unless the user asks."""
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
    hosts: Sequence[Host], on_gpus: Collection[str] | None, *, distributed: bool = True
) -> str | None:
    """The version for the hosts that need a torch. Raises if none suits, before any is installed.

    `on_gpus` names the hosts that are to use their GPUs. If that is not known yet, it is None: a
    build that suits all GPUs is then preferred, but not required.
    Returns None if no host needs one, or if only the installer can resolve the user's requirement.
    """
    needy = [host for host in hosts if not host.keeps_torch]
    peers = [host for host in hosts if host.keeps_torch and host.torch_build]
    check_builds_match(
        hosts, {host.name: host.torch_build for host in peers}, on_gpus, distributed=distributed
    )
    if not needy:
        return None
    outfit = needy[0].requirements
    versions = _allowed_versions(needy[0], peers)
    oldest = outfit.libraries.get("torch", ())
    if versions and release_of(versions[0]) < oldest:
        raise HostError(
            f"{needy[0].name}: environment.requirements asks for torch {versions[0]}, "
            f"and dlctl needs {'.'.join(map(str, oldest))} or newer",
            "pin a newer release, or leave torch out of the requirements",
            host=needy[0].name,
        )
    # What another index or a URL has is known only once it is installed.
    is_from_pypi = not outfit.has_custom_source()
    gpu_hosts = [h for h in needy if on_gpus is None or h.name in on_gpus]
    suited = [v for v in versions if not any(_misfit(v, host) for host in gpu_hosts)]
    if versions and not suited and on_gpus is not None and is_from_pypi:
        misfits = [host for host in gpu_hosts if _misfit(versions[0], host)]
        raise combine_errors(
            [_no_build_suits(h, versions[0], hosts, peers, on_gpus) for h in misfits]
        )
    version = next(iter(suited or versions), None)
    if version and is_from_pypi:
        builds = {h.name: _planned(version, h) if h in needy else h.torch_build for h in hosts}
        check_builds_match(hosts, builds, on_gpus, distributed=distributed)
    return version


def check_builds_match(
    hosts: Sequence[Host],
    builds: Mapping[str, TorchBuild | None],
    on_gpus: Collection[str] | None,
    *,
    distributed: bool = True,
) -> list[str]:
    """Raises if these builds cannot work together. Returns a warning if they merely differ.

    Builds have to match only if the hosts use torch.distributed, which serving replicas do not.
    """
    known = {name: build for name, build in builds.items() if build}
    versions = {name: build.version for name, build in known.items()}
    differ = len(set(versions.values())) > 1
    warnings = [f"the hosts' torch builds differ: {_listing(versions)}"] if differ else []
    if not distributed:
        return warnings
    with_gpus = [h.name for h in hosts if h.name in (on_gpus or ()) and _gpus_to_use(h)]

    def refuse(problem: str, names: Iterable[str], describe: Callable[[TorchBuild], str]) -> None:
        odd_one = min(names := list(names), key=lambda name: release_of(known[name].version))
        raise HostError(
            f"{problem}: {_listing({name: describe(known[name]) for name in names})}",
            _pin_hint("give them all one", hosts, on_gpus or ()),
            f"install the same build on each, or {PYTHON_HINT}",
            host=odd_one,
        )

    if len({release_of(build.version) for build in known.values()}) > 1:
        refuse("the hosts' torch versions differ", known, lambda build: build.version)
    on_amd = [name for name in known if name in (on_gpus or ()) and known[name].rocm]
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
    """The versions that the peers and the user's requirements allow, the best first."""
    outfit = host.requirements
    wanted = outfit.specifier_of("torch", host.facts)
    if pin := exact_pin(wanted):
        return [pin]
    if any(each.url for each in outfit.requirements_of("torch", host.facts)):
        return []
    if peers:
        usual = Counter(base_version(peer.facts["torch"]) for peer in peers).most_common(1)[0][0]
        return [usual] if satisfies(usual, wanted) else []
    versions = [v for v in _by_likeness_to_launcher() if satisfies(v, wanted)]
    if not versions and outfit.libraries.get("torch"):  # a range that is too old, to be refused
        return [v for minor in range(5, -1, -1) if satisfies(v := f"2.{minor}.1", wanted)]
    return [v for v in versions if _suits_pinned_companions(v, host)] or versions


def _by_likeness_to_launcher() -> list[str]:
    """The launcher's release comes first, as the memory check is traced with it."""
    versions = [row.version for row in reversed(PYPI_BUILDS)]
    own = installed_build()
    if not own or release_of(own.version) < OLDEST_TORCH:
        return versions
    major, minor = release_of(own.version)
    versions.sort(key=lambda v: (major - release_of(v)[0], abs(minor - release_of(v)[1])))
    is_release = own.version.partition("+")[0] == base_version(own.version)
    return list(dict.fromkeys([base_version(own.version), *versions])) if is_release else versions


def _suits_pinned_companions(version: str, host: Host) -> bool:
    from packaging.specifiers import SpecifierSet

    return all(
        satisfies(pin, SpecifierSet(matching))
        for name, matching in companion_versions(version).items()
        if (pin := exact_pin(host.requirements.specifier_of(name, host.facts)))
    )


def _planned(version: str, host: Host) -> TorchBuild:
    """The build that this version would be on the host. A tag like +cu126 names its CUDA."""
    usual = pypi_build(base_version(version), host.facts["markers"]["platform_machine"])
    if tag := re.search(r"\+cu(\d+)(\d)$", version):
        cuda = f"{tag[1]}.{tag[2]}"
        return usual._replace(version=version) if cuda == usual.cuda else TorchBuild(version, cuda)
    return TorchBuild(version) if "+" in version else usual


def _gpus_to_use(host: Host) -> list[Gpu]:
    listed = host.settings.devices
    return [gpu for name, gpu in host.gpu_report.gpus.items() if not listed or name in listed]


def _misfit(version: str, host: Host) -> str | None:
    """Says why this version would not work on the host, or returns None if it would."""
    python = release_of(host.facts["python_version"])
    first = max((t for p, t in _FIRST_TORCH_FOR_PYTHON.items() if p <= python), default=())
    if release_of(version) < first:
        return f"torch {version} has no build for its Python {host.facts['python_version']}"
    return first_unusable_reason(_planned(version, host), host.gpu_report, _gpus_to_use(host))


def _no_build_suits(
    host: Host,
    version: str,
    hosts: Sequence[Host],
    peers: Sequence[Host],
    on_gpus: Collection[str],
) -> HostError:
    if host.requirements.specifier_of("torch", host.facts):
        problem = "the torch that environment.requirements asks for would not work there"
    elif peers:
        problem = f"it needs the torch release of {peers[0].name}, which would not work there"
    else:
        problem = "no torch release from PyPI suits it" + (" and its peers" if hosts[1:] else "")
    return HostError(
        f"{host.name}: {problem}: {_misfit(version, host)}",
        _pin_hint("take a release that suits all hosts", hosts, on_gpus),
        _OWN_BUILD_HINT,
        CPU_HINT,
        host=host.name,
    )


def _pin_hint(lead: str, hosts: Sequence[Host], on_gpus: Collection[str]) -> str:
    """The flag that gives all these hosts one suitable release. Empty if there is none."""
    installed = {base_version(host.facts["torch"]) for host in hosts if host.facts["torch"]}
    candidates = [v for v in _by_likeness_to_launcher() if v not in installed]
    if len(set(map(release_of, installed))) > 1:  # the hosts that have the newest can keep it
        candidates.insert(0, max(installed, key=version_numbers))
    for version in candidates:
        misfits = (_misfit(version, host) for host in hosts if host.name in on_gpus)
        if release_of(version) >= OLDEST_TORCH and not any(misfits):
            return f"{lead}: --set 'environment.requirements=[torch=={version}]'"
    return ""


def _listing(descriptions: Mapping[str, str]) -> str:
    holders = defaultdict(list)
    for name, description in descriptions.items():
        holders[description].append(name)
    return "; ".join(f"{text} on {', '.join(names[:5])}" for text, names in holders.items())
