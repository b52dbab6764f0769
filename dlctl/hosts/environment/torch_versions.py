"""Compares versions of torch, and of its companions torchvision and torchaudio."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlctl.agent.probe.torch_builds import base_version, release_of

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

COMPANIONS = ("torchvision", "torchaudio")


def companion_versions(torch: str) -> dict[str, str]:
    """Return the specifier of the versions of each companion that work with this torch.

    The companions' metadata is unreliable: torchaudio 2.11.0 needs torch 2.11, and does not say so.
    """
    major, minor = (*release_of(torch), 0, 0)[:2]
    if major < 2:
        return {}
    # From these releases on, the companions use torch's stable ABI, and work with any later torch.
    return {
        "torchvision": ">=0.29" if (major, minor) >= (2, 14) else f"==0.{minor + 15}.*",
        "torchaudio": ">=2.11" if (major, minor) >= (2, 11) else f"==2.{minor}.*",
    }


def is_companion_of(name: str, version: str, torch: str) -> bool:
    """Return whether this version of a companion works with this torch.

    A vendor's pre-release builds are assumed to match, as vendors number them in their own way.
    """
    from packaging.specifiers import SpecifierSet

    if _is_prerelease(version) or _is_prerelease(torch):
        return True
    return SpecifierSet(companion_versions(torch).get(name, "")).contains(base_version(version))


def satisfies(version: str, wanted: SpecifierSet) -> bool:
    """Return whether a version is wanted. A vendor's 2.8.0a0 meets `>=2.8`, but not `==2.8.0`."""
    from packaging.version import InvalidVersion

    if not (exact_pin(wanted) and _is_prerelease(version)):
        forms = [version, as_released(version)]
    else:
        forms = [version]
    try:
        return any(wanted.contains(form, prereleases=True) for form in forms)
    except InvalidVersion:
        return False


def exact_pin(wanted: SpecifierSet) -> str | None:
    """Return the one version that a specifier such as `==2.8.0` pins, or None."""
    pins = (each.version for each in wanted if each.operator in ("==", "==="))
    return next((pin for pin in pins if not pin.endswith("*")), None)


def as_released(version: str) -> str:
    """Turn 2.8.0a0+nv25.05 into 2.8.0+nv25.5, which other packages' requirements accept."""
    from packaging.version import InvalidVersion, Version

    try:
        local = Version(version).local
    except InvalidVersion:
        local = None
    return base_version(version) + (f"+{local}" if local else "")


def _is_prerelease(version: str) -> bool:
    rest = version.partition("+")[0].removeprefix(base_version(version))
    return bool(rest) and not rest.startswith(".post")
