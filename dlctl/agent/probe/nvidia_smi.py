"""Lists a host's NVIDIA GPUs and its driver, as nvidia-smi reports them."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from ...protocol.host_facts import GpuFacts, NvidiaFacts


_FIELDS = ("index", "uuid", "memory.free", "memory.total", "driver_version", "compute_cap", "name")
_TIMEOUT_SECONDS = 30  # without persistence mode, nvidia-smi first has to wake each GPU
_DEVICE_FILES = "/dev/nvidia[0-9]*"


class Gpu(NamedTuple):
    """One GPU. A field is None where nvidia-smi does not report it."""

    uuid: str
    free_bytes: int | None = None
    total_bytes: int | None = None
    capability: str | None = None
    name: str | None = None

    @property
    def description(self) -> str:
        capability = f" (compute capability {self.capability})" if self.capability else ""
        return f"{self.name or 'GPU'}{capability}"


class GpuReport(NamedTuple):
    """The GPUs that tasks would see, by torch's device name, whether or not torch can use them."""

    gpus: Mapping[str, Gpu]
    driver: str | None = None
    compat_driver: str | None = None
    """The version of the newer driver library from a forward-compatibility package, if any."""
    error: Sequence[str] = ()
    """Why the GPUs could not be listed, and then the remedy."""

    def to_json(self) -> NvidiaFacts:
        return {
            "gpus": {name: cast("GpuFacts", gpu._asdict()) for name, gpu in self.gpus.items()},
            "driver": self.driver,
            "compat_driver": self.compat_driver,
            "error": self.error,
        }

    @classmethod
    def from_json(cls, facts: NvidiaFacts) -> GpuReport:
        gpus = {name: Gpu(**gpu) for name, gpu in facts["gpus"].items()}
        return cls(gpus, facts["driver"], facts["compat_driver"], facts["error"])


def query(environment: Mapping[str, str]) -> GpuReport:
    """Run nvidia-smi in this environment. GPUs are numbered in PCI_BUS_ID order."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return GpuReport({})  # the user has hidden all GPUs
    fields: Sequence[str] = _FIELDS
    try:
        code, output = run(fields, environment)
        if code and '"compute_cap" is not a valid field' in output:  # an old driver
            fields = [field for field in fields if field != "compute_cap"]
            code, output = run(fields, environment)
    except FileNotFoundError:
        if not (devices := sorted(glob.glob(_DEVICE_FILES))):
            return GpuReport({})
        problem = f"it has GPUs ({devices[0]}), but nvidia-smi is not on its PATH"
        return GpuReport({}, error=[problem, "add its folder to PATH in ~/.profile there"])
    except OSError as error:
        problem = f"nvidia-smi cannot be started: {error.strerror}"
        return GpuReport({}, error=[problem, "reinstall the NVIDIA driver's utilities"])
    except subprocess.TimeoutExpired:
        problem = f"nvidia-smi did not answer within {_TIMEOUT_SECONDS:g} s"
        return GpuReport({}, error=[problem, "a GPU may be stuck: see dmesg there, or reboot it"])
    if code:
        return _failure(code, output)
    cells = (map(str.strip, line.split(",", len(fields) - 1)) for line in output.splitlines())
    rows = [dict(zip(fields, each, strict=False)) for each in cells]
    rows = [row for row in rows if row["index"].isdigit() and "uuid" in row]
    driver = next((_version(row.get("driver_version")) for row in rows), None)
    gpus = {f"cuda:{n}": _gpu(row) for n, row in enumerate(_visible(rows, visible))}
    return GpuReport(gpus, driver, driver and _compat_driver(driver, environment))


def narrow_visible(environment: Mapping[str, str], indexes: Sequence[int]) -> str:
    """Return a CUDA_VISIBLE_DEVICES that shows only these of the visible GPUs, in this order."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[n].strip() if visible else str(n) for n in indexes)


def run(
    fields: Sequence[str], environment: Mapping[str, str], subject: str = "gpu"
) -> tuple[int, str]:
    """Return the exit code and the output of one query."""
    # After a timeout, subprocess.run would wait forever for a process stuck in the driver.
    process = subprocess.Popen(
        ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        raise
    return process.returncode, output


def _failure(code: int, output: str) -> GpuReport:
    if "No devices were found" in output and not glob.glob(_DEVICE_FILES):
        return GpuReport({})
    lines = (line for line in output.splitlines() if not re.match(r"\d+, ", line))
    message = " ".join(" ".join(lines).split())[:300] or f"exit code {code}"
    remedy = "repair the NVIDIA driver, until nvidia-smi works there"
    if "version mismatch" in message:
        remedy = "the driver was updated while it was loaded: reboot that host"
    return GpuReport({}, error=[f"nvidia-smi failed: {message}", remedy])


def _visible(rows: list[dict[str, str]], visible: str | None) -> list[dict[str, str]]:
    if visible is None:
        return rows
    chosen = []
    for name in map(str.strip, visible.split(",")):
        matches = [r for r in rows if name == r["index"] or (name and r["uuid"].startswith(name))]
        if name.startswith("MIG-"):
            matches = [{"uuid": name}]
        if not matches:
            break  # CUDA also stops at the first name that it does not know
        chosen.append(matches[0])
    return chosen


def _gpu(row: Mapping[str, str]) -> Gpu:
    mebibytes = (row.get(field, "") for field in ("memory.free", "memory.total"))
    free, total = (int(text) << 20 if text.isdigit() else None for text in mebibytes)
    return Gpu(row["uuid"], free, total, _version(row.get("compute_cap")), row.get("name"))


def _version(text: str | None) -> str | None:
    return text if re.fullmatch(r"\d+(\.\d+)+", text or "") else None


def _compat_driver(driver: str, environment: Mapping[str, str]) -> str | None:
    """Return the version of the libcuda that tasks would load, if it is newer than `driver`."""
    folders = filter(None, environment.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.join(folder, "libcuda.so.1") for folder in folders]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        cache = subprocess.check_output(["/sbin/ldconfig", "-p"], errors="replace", timeout=5)
        paths += re.findall(r"(?m)=> (.*/libcuda\.so\.1)$", cache)
    loaded = next(filter(os.path.exists, paths), "libcuda.so.1")
    version = _version(os.path.realpath(loaded).rpartition(".so.")[2])
    is_newer = version and int(version.partition(".")[0]) > int(driver.partition(".")[0])
    return version if is_newer else None
