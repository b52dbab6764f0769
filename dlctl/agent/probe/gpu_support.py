"""Decides whether a build of torch can run on a host's driver and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .nvidia_smi import Gpu, GpuReport
from .torch_builds import PYPI_BUILDS, TorchBuild, base_version, pypi_build, version_numbers

# The key is CUDA's major version, because CUDA 12.8, say, runs on the first driver for 12.0.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}


def oldest_driver(cuda: str) -> int:
    """Return the oldest driver for a CUDA version. One newer than the table gets its last row."""
    major = version_numbers(cuda)[0]
    return max((d for m, d in _OLDEST_DRIVERS.items() if m <= major), default=0)


def is_driver_too_old(build: TorchBuild, report: GpuReport) -> bool:
    driver = report.compat_driver or report.driver
    return bool(build.cuda and driver and version_numbers(driver)[0] < oldest_driver(build.cuda))


def why_unusable(build: TorchBuild, report: GpuReport, gpu: Gpu) -> str | None:
    """Return why this build cannot use this GPU, or None if it can."""
    torch = f"torch {build.version}"
    if not build.cuda:
        return f"{torch} is a {build.backend} build, which cannot use its {gpu.description}"
    if is_driver_too_old(build, report):
        needs = f"needs driver {oldest_driver(build.cuda)} or newer"
        return (
            f"{torch} is built for {build.backend} and {needs}, but the driver is {report.driver}"
        )
    if gpu.capability and not _has_kernels(build, version_numbers(gpu.capability)):
        built_for = ", ".join([build.backend, *build.architectures])
        return f"{torch} has no kernels for its {gpu.description}; it is built for {built_for}"
    return None


def first_unusable_reason(build: TorchBuild, report: GpuReport, gpus: Iterable[Gpu]) -> str | None:
    return next(filter(None, (why_unusable(build, report, gpu) for gpu in gpus)), None)


def remedies(build: TorchBuild, report: GpuReport, machine: str) -> list[str]:
    """Return hints for a host whose installed torch can use none of its GPUs."""
    # The installed version is left out, because pinning it would change nothing.
    others = (row.version for row in PYPI_BUILDS if row.version != base_version(build.version))
    suited = [
        version
        for version in others
        if not first_unusable_reason(pypi_build(version, machine), report, report.gpus.values())
    ]
    hints = ["install a build of torch that suits it, and name its Python with `python: PATH`"]
    if suited:
        pin = f"--set 'environment.requirements=[torch=={suited[-1]}]'"
        hints = [f"have dlctl install a build that suits it, beside the host's own: {pin}"]
    if is_driver_too_old(build, report):
        hints.append("or upgrade the driver, or put NVIDIA's cuda-compat folder on LD_LIBRARY_PATH")
    return hints


def _has_kernels(build: TorchBuild, capability: tuple[int, ...]) -> bool:
    if not build.architectures:
        # Only rule out the GPUs that CUDA 13 dropped. A newer GPU may run the build's PTX.
        return version_numbers(build.cuda or "") < (13,) or capability >= (7, 5)
    for kind, number, suffix in re.findall(
        r"(sm|compute)_(\d+)(a?)", " ".join(build.architectures)
    ):
        target = divmod(int(number), 10)
        if suffix:
            runs = capability == target
        else:
            # Machine code runs within its major version, and PTX on any later GPU.
            runs = capability >= target and (kind == "compute" or capability[0] == target[0])
        if runs:
            return True
    return False
