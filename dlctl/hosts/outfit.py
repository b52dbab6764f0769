"""What a host needs for a run's tasks, and what of it a host lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dlctl.agent.frames import Message
from dlctl.spec.environment import requirement_in

LIBRARIES = {
    "torch": (2, 6),
    "numpy": (1, 24),
    "pydantic": (2, 12),
    "ruamel.yaml": (0, 18),
    "safetensors": (0, 4, 3),
}
"""What dlctl's code imports on a host, each with the oldest version that will do."""
# The first optimizer would import torch._dynamo, which takes as long as torch itself.
TRAINING_MODULES = ("torch", "torch._dynamo", "dlctl.training.task")
TRAINING_VARIABLES = {
    "PYTHONHASHSEED": "0",  # or a vocabulary made from a set would differ from host to host
    # NCCL's watchdog would kill the survivors of a fault before they have saved.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
_SOURCE_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")


@dataclass(frozen=True)
class Outfit:
    variables: Mapping[str, str] = field(default_factory=dict)
    hidden: Sequence[str] = ()
    """The names of those whose values are secret."""
    libraries: Mapping[str, tuple[int, ...]] = field(default_factory=lambda: LIBRARIES)
    requirements: Sequence[str] = ()
    """The lines of a requirements file."""
    local_digest: str = ""
    """Of the project's files that those lines name."""
    may_install: bool = True
    warm_modules: Sequence[str] = TRAINING_MODULES

    def lacking(self, facts: Message) -> list[str]:
        return [*self.lacking_libraries(facts), *self.lacking_requirements(facts)]

    def lacking_libraries(self, facts: Message) -> list[str]:
        """As requirements. The user's own word on torch is among them, as all else builds on it."""
        versions = facts["packages"] | {"torch": facts["torch"]}
        lacking = [
            name + (f">={'.'.join(map(str, oldest))}" if oldest else "")
            for name, oldest in self.libraries.items()
            if name in facts["missing"]
            or _numbers(versions.get(name.replace(".", "-")) or "9999") < oldest
        ]
        return [line for line in self._of_torch() if not _is_met(line, facts)] + lacking

    def lacking_requirements(self, facts: Message) -> list[str]:
        wanted = (line for line in self.requirements if line[0] != "-" or line.startswith("-e"))
        return [line for line in wanted if not _is_met(line, facts)]

    def library_lines(self, facts: Message, torch: str | None) -> list[str]:
        """`torch` is the version to take, unless the user has named one."""
        lacking = [line.partition(" --hash")[0] for line in self.lacking_libraries(facts)]
        if torch and not self._of_torch():
            lacking = [f"torch=={torch}" if is_torch(line) else line for line in lacking]
        if "numpy" not in (*facts["packages"], *self.libraries):
            lacking.append("numpy")  # torch complains at each import without it
        return [line for line in self.requirements if line.startswith(_SOURCE_OPTIONS)] + lacking

    def _of_torch(self) -> list[str]:
        return [line for line in self.requirements if is_torch(line) and line != "torch"]


def is_torch(line: str) -> bool:
    named = requirement_in(line) if line.lower().startswith("torch") else None
    return named is not None and named.name.lower() == "torch"


def release_of(version: str) -> tuple[int, ...]:
    """2.13.1+cu130 is of the release (2, 13)."""
    return _numbers(version)[:2]


def _numbers(version: str) -> tuple[int, ...]:
    digits = "".join(each if each in "0123456789." else " " for each in version).partition(" ")[0]
    return tuple(map(int, filter(None, digits.split("."))))


def _is_met(line: str, facts: Message) -> bool:
    """What only an installer can judge, as an extra or a URL, is not."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion

    wanted = requirement_in(line)
    if wanted and wanted.marker and not wanted.marker.evaluate(facts["markers"]):
        return True
    if not wanted or wanted.extras or wanted.url:
        return False
    version = facts["packages"].get(canonicalize_name(wanted.name))
    try:
        return version is not None and wanted.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False
