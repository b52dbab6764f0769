"""What a host needs for a run's tasks, and what of it a host lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dlctl.agent.probe.torch_builds import OLDEST_TORCH, version_numbers
from dlctl.hosts.environment.torch_versions import COMPANIONS, is_companion_of, satisfies
from dlctl.protocol.frames import JsonObject
from dlctl.spec.run.environment import parse_requirement

if TYPE_CHECKING:
    from packaging.requirements import Requirement
    from packaging.specifiers import SpecifierSet

LIBRARIES = {
    "torch": OLDEST_TORCH,
    "numpy": (1, 24),
    "pydantic": (2, 12),
    "ruamel.yaml": (0, 18),
    "safetensors": (0, 4, 3),
}
"""What dlctl's code imports on a host, each with the oldest version that will do."""
# The first optimizer would import torch._dynamo, which takes as long as torch itself.
TRAINING_MODULES = ("torch", "torch._dynamo", "dlctl.training.entry")
TRAINING_VARIABLES = {
    "PYTHONHASHSEED": "0",  # or a vocabulary made from a set would differ from host to host
    # NCCL's watchdog would kill the survivors of a fault before they have saved.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
_SOURCE_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")


@dataclass(frozen=True)
class HostRequirements:
    variables: Mapping[str, str] = field(default_factory=dict)
    secret_names: Sequence[str] = ()
    """The names of those whose values are secret."""
    libraries: Mapping[str, tuple[int, ...]] = field(default_factory=lambda: LIBRARIES)
    lines: Sequence[str] = ()
    """The lines of a requirements file."""
    local_digest: str = ""
    """Of the project's files that those lines name."""
    may_install: bool = True
    preload_modules: Sequence[str] = TRAINING_MODULES

    def missing(self, facts: JsonObject) -> list[str]:
        return [*self.missing_libraries(facts), *self.missing_user_packages(facts)]

    def missing_libraries(self, facts: JsonObject) -> list[str]:
        """As requirements. The user's own word on torch is among them, as all else builds on it.

        A torch that is merely too old is not: it is refused, and never replaced unasked.
        """
        versions = {name: v for name, v in facts["packages"].items() if name != "torch"}
        lacking = [
            name + (f">={'.'.join(map(str, oldest))}" if oldest else "")
            for name, oldest in self.libraries.items()
            if name in facts["missing"]
            or version_numbers(versions.get(name.replace(".", "-")) or "9999") < oldest
        ]
        return [line for line in self.torch_lines() if not _is_met(line, facts)] + lacking

    def missing_user_packages(self, facts: JsonObject) -> list[str]:
        """The user's requirements that are not met, torch aside."""
        wanted = (line for line in self.lines if line[0] != "-" or line.startswith("-e"))
        return [line for line in wanted if not is_torch(line) and not _is_met(line, facts)]

    def keeps_torch(self, facts: JsonObject) -> bool:
        return not any(map(is_torch, self.missing_libraries(facts)))

    def kept_companions(self, facts: JsonObject) -> dict[str, str]:
        """The versions of the host's torchvision and torchaudio, where they can stay."""
        versions = {name: facts["packages"].get(name) for name in COMPANIONS}
        return {
            name: version
            for name, version in versions.items()
            if version and all(_is_met(line, facts) for line in [name, *self._lines_of(name)])
        }

    def source_lines(self) -> list[str]:
        return [line for line in self.lines if line.startswith(_SOURCE_OPTIONS)]

    def has_custom_source(self) -> bool:
        """Whether torch may come from elsewhere than PyPI."""
        return bool(self.source_lines()) or any(map(_has_url, self.torch_lines()))

    def torch_lines(self) -> list[str]:
        return self._lines_of("torch")

    def requirements_of(self, name: str, facts: JsonObject) -> list[Requirement]:
        """The user's requirements for this package that apply on the host."""
        named = filter(None, map(parse_requirement, self._lines_of(name)))
        return [each for each in named if not each.marker or each.marker.evaluate(facts["markers"])]

    def specifier_of(self, name: str, facts: JsonObject) -> SpecifierSet:
        from packaging.specifiers import SpecifierSet

        return SpecifierSet(",".join(str(r.specifier) for r in self.requirements_of(name, facts)))

    def _lines_of(self, name: str) -> list[str]:
        return [line for line in self.lines if _names(line, name)]


def is_torch(line: str) -> bool:
    return _names(line, "torch")


def _names(line: str, name: str) -> bool:
    named = parse_requirement(line) if line.lower().startswith(name) else None
    return named is not None and named.name.lower() == name


def _has_url(line: str) -> bool:
    return bool((named := parse_requirement(line)) and named.url)


def _is_met(line: str, facts: JsonObject) -> bool:
    """What only an installer can judge, as an extra or a URL, is not."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion

    wanted = parse_requirement(line)
    if wanted and wanted.marker and not wanted.marker.evaluate(facts["markers"]):
        return True
    if not wanted or wanted.url:
        return False
    name = canonicalize_name(wanted.name)
    version = facts["packages"].get(name)
    if name == "torch":  # PyPI's 2.6.0 calls itself 2.6.0+cu124, and a source build has no record
        version = facts["torch"] or version
        return version is not None and satisfies(version, wanted.specifier)
    if version is None or wanted.extras:
        return False
    if name in COMPANIONS and facts["torch"]:
        is_matched = is_companion_of(name, version, facts["torch"])
        return is_matched and satisfies(version, wanted.specifier)
    try:
        return wanted.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False
