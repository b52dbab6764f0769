"""Describes builds of torch: the one that is installed, and the ones that PyPI has."""

from __future__ import annotations

import contextlib
import importlib.util
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from ...protocol.host_facts import TorchBuildFacts


OLDEST_TORCH = (2, 6)


class TorchBuild(NamedTuple):
    """One build of torch. `cuda` and `rocm` are both None for a CPU build."""

    version: str
    cuda: str | None = None
    rocm: str | None = None
    architectures: Sequence[str] = ()
    """The result of torch.cuda.get_arch_list(), or empty if that is unknown."""
    nccl: str | None = None

    @property
    def backend(self) -> str:
        return f"CUDA {self.cuda}" if self.cuda else f"ROCm {self.rocm}" if self.rocm else "CPU"

    def to_json(self) -> TorchBuildFacts:
        return cast("TorchBuildFacts", self._asdict())


_FROM_MAXWELL = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")
_FROM_TURING = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
_FROM_VOLTA = ("sm_70", *_FROM_TURING)
_ON_ARM = ("sm_80", "sm_90", "sm_100", "sm_110", "sm_120")

PYPI_BUILDS = (
    TorchBuild("2.6.0", "12.4", None, _FROM_MAXWELL, "2.21.5"),
    TorchBuild("2.7.1", "12.6", None, _FROM_MAXWELL, "2.26.2"),
    TorchBuild("2.8.0", "12.8", None, _FROM_VOLTA, "2.27.3"),
    TorchBuild("2.9.1", "12.8", None, _FROM_VOLTA, "2.27.5"),
    TorchBuild("2.10.0", "12.8", None, _FROM_VOLTA, "2.27.5"),
    TorchBuild("2.11.0", "13.0", None, _FROM_TURING, "2.28.9"),
    TorchBuild("2.12.1", "13.0", None, _FROM_TURING, "2.29.7"),
    TorchBuild("2.13.0", "13.0", None, _FROM_TURING, "2.29.7"),
    TorchBuild("2.14.1", "13.0", None, _FROM_TURING, "2.30.7"),
    TorchBuild("2.15.0", "13.2", None, _FROM_TURING, "2.30.7"),
    TorchBuild("2.16.0", "13.2", None, _FROM_TURING, "2.32.3"),
)
"""The last patch of each release, for Linux on x86-64, oldest first."""


def version_numbers(version: str) -> tuple[int, ...]:
    """Return (2, 8, 0) for 2.8.0a0+nv25.05."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def release_of(version: str) -> tuple[int, ...]:
    """Return (2, 13) for 2.13.1+cu130."""
    return version_numbers(version)[:2]


def base_version(version: str) -> str:
    """Return 2.8.0, the release that an index has, for 2.8.0a0+nv25.05."""
    return ".".join(map(str, version_numbers(version)))


def pypi_build(version: str, machine: str) -> TorchBuild:
    """Return PyPI's build of this version. A release newer than the table is like its last row."""
    older = [row for row in PYPI_BUILDS if release_of(row.version) <= release_of(version)]
    row = older[-1] if older else PYPI_BUILDS[0]
    if machine == "aarch64":
        if release_of(version) < (2, 11):
            return TorchBuild(version)
        row = row._replace(architectures=_ON_ARM)
    return row._replace(version=version, nccl=row.nccl if row.version == version else None)


def installed_build() -> TorchBuild | None:
    """Read the installed build from torch/version.py, because importing torch takes seconds."""
    if folder := _torch_folder():
        with contextlib.suppress(OSError, KeyError):
            text = (folder / "version.py").read_text(errors="replace")
            found = dict(
                re.findall(r"""(?m)^(__version__|cuda|hip)\b[^=\n]*= *['"](.+)['"]""", text)
            )
            return TorchBuild(found["__version__"], found.get("cuda"), found.get("hip"))
    return None


def installed_architectures() -> list[str]:
    """Return what torch.cuda.get_arch_list() would, by finding that text in torch's library."""
    path = (_torch_folder() or Path("/")) / "lib/libtorch_python.so"
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if found := re.search(rb"(sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+)\0", content):
            return found[1].decode().split()
    return []


def _torch_folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None
