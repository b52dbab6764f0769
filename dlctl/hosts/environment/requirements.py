"""The packages and environment variables that a run needs on a host, and which are missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dlctl.agent.probe.torch_builds import OLDEST_TORCH, version_numbers
from dlctl.hosts.environment.torch_versions import COMPANIONS, is_companion_of, satisfies
from dlctl.protocol.host_facts import HostFacts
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
"""The libraries that dlctl's code imports on a host, each with its oldest supported version."""
SUPERVISOR_LIBRARIES = {name: LIBRARIES[name] for name in ("pydantic", "ruamel.yaml")}
"""The libraries that a supervisor on a host imports."""
SCRIPT_MODULES = ("dlctl.agent.scripts.wrapper",)
# torch._dynamo is preloaded because the first optimizer imports it, which is as slow as torch.
TRAINING_MODULES = ("torch", "torch._dynamo", "dlctl.training.entry", "dlctl.spec.run.preload")
FINE_TUNING_MODULES = ("datasets", "peft", "dlctl.hf.model", "dlctl.hf.inspection")
TRAINING_VARIABLES = {
    "PYTHONHASHSEED": "0",  # otherwise a vocabulary built from a set differs between hosts
    # After a fault, NCCL's watchdog would kill the surviving tasks before they save a checkpoint.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
_SOURCE_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")


@dataclass(frozen=True)
class HostRequirements:
    """What every host of a run needs before it can start tasks."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """The environment variables of the tasks."""
    secret_names: Sequence[str] = ()
    """The variables whose values must not appear in any log."""
    libraries: Mapping[str, tuple[int, ...]] = field(default_factory=lambda: LIBRARIES)
    """What dlctl itself needs, as in `LIBRARIES`."""
    lines: Sequence[str] = ()
    """The user's requirements, as the lines of a requirements file."""
    local_digest: str = ""
    """The digest of the project files that `lines` name, such as wheels."""
    may_install: bool = True
    preload_modules: Sequence[str] = TRAINING_MODULES
    """The modules that the fork server imports, so that tasks start quickly."""
    warm_modules: Sequence[str] = ()
    """The modules of the warm parent that the fork server may come from. With none, it may not."""
    keep_warm_seconds: float = 0

    def secret_values(self) -> list[str]:
        return [self.variables[name] for name in self.secret_names if name in self.variables]

    def missing(self, facts: HostFacts) -> list[str]:
        """Return all requirements that the host does not meet."""
        return [*self.missing_libraries(facts), *self.missing_user_packages(facts)]

    def missing_libraries(self, facts: HostFacts) -> list[str]:
        """Return a requirement for each of dlctl's libraries that is absent or too old.

        The user's requirements for torch count here too, as all other packages build on torch. A
        torch that is only too old for dlctl does not count: it is refused, and never replaced
        unless the user asks.
        """
        versions = {name: v for name, v in facts["packages"].items() if name != "torch"}
        missing = [
            name + (f">={'.'.join(map(str, oldest))}" if oldest else "")
            for name, oldest in self.libraries.items()
            if name in facts["missing"]
            or version_numbers(versions.get(name.replace(".", "-")) or "9999") < oldest
        ]
        return [line for line in self.torch_lines() if not _is_met(line, facts)] + missing

    def missing_user_packages(self, facts: HostFacts) -> list[str]:
        """Return the user's requirements that are not met, other than those for torch."""
        wanted = (line for line in self.lines if line[0] != "-" or line.startswith("-e"))
        return [line for line in wanted if not is_torch(line) and not _is_met(line, facts)]

    def keeps_torch(self, facts: HostFacts) -> bool:
        """Return whether the host has a torch, and the user's requirements accept it."""
        return not any(map(is_torch, self.missing_libraries(facts)))

    def kept_companions(self, facts: HostFacts) -> dict[str, str]:
        """Return the versions of the host's torchvision and torchaudio, if those can be kept."""
        versions = {name: facts["packages"].get(name) for name in COMPANIONS}
        return {
            name: version
            for name, version in versions.items()
            if version and all(_is_met(line, facts) for line in [name, *self._lines_of(name)])
        }

    def source_lines(self) -> list[str]:
        """Return the lines that say where packages come from, such as `--index-url`."""
        return [line for line in self.lines if line.startswith(_SOURCE_OPTIONS)]

    def has_custom_source(self) -> bool:
        """Return whether torch may come from somewhere other than PyPI."""
        return bool(self.source_lines()) or any(map(_has_url, self.torch_lines()))

    def torch_lines(self) -> list[str]:
        return self._lines_of("torch")

    def requirements_of(self, name: str, facts: HostFacts) -> list[Requirement]:
        """Return the user's requirements for this package that apply on the host."""
        parsed = filter(None, map(parse_requirement, self._lines_of(name)))
        return [
            each for each in parsed if not each.marker or each.marker.evaluate(facts["markers"])
        ]

    def specifier_of(self, name: str, facts: HostFacts) -> SpecifierSet:
        """Return the versions of this package that the user's requirements allow on the host."""
        from packaging.specifiers import SpecifierSet

        return SpecifierSet(",".join(str(r.specifier) for r in self.requirements_of(name, facts)))

    def _lines_of(self, name: str) -> list[str]:
        return [line for line in self.lines if _is_for_package(line, name)]


def is_torch(line: str) -> bool:
    return _is_for_package(line, "torch")


def _is_for_package(line: str, name: str) -> bool:
    parsed = parse_requirement(line) if line.lower().startswith(name) else None
    return parsed is not None and parsed.name.lower() == name


def _has_url(line: str) -> bool:
    return bool((parsed := parse_requirement(line)) and parsed.url)


def _is_met(line: str, facts: HostFacts) -> bool:
    """Return whether the host meets this line of a requirements file.

    A requirement that only an installer can check, such as an extra or a URL, is not met.
    """
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion

    wanted = parse_requirement(line)
    if wanted and wanted.marker and not wanted.marker.evaluate(facts["markers"]):
        return True
    if not wanted or wanted.url:
        return False
    name = canonicalize_name(wanted.name)
    version = facts["packages"].get(name)
    if name == "torch":
        # PyPI's 2.6.0 calls itself 2.6.0+cu124, and a source build has no package metadata.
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
