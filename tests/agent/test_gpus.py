"""Tests of how the probe interprets nvidia-smi's output and the installed torch."""

import re

import pytest
import torch

from dlctl.agent import socket_interface
from dlctl.agent.probe import hardware, nvidia_smi, torch_builds
from dlctl.agent.probe.gpu_support import why_unusable
from dlctl.agent.probe.nvidia_smi import Gpu, GpuReport
from dlctl.agent.probe.torch_builds import TorchBuild, pypi_build
from tests.support.gpu_hosts import A100, MISMATCH, P100, V100, write_command, write_nvidia_smi

CUDA_13 = TorchBuild("2.13.0+cu130", "13.0")


def query(folder, **variables):
    return nvidia_smi.query({"PATH": f"{folder}", **variables})


@pytest.mark.processes
def test_gpus_are_numbered_as_cuda_would(tmp_path):
    uuids = write_nvidia_smi(tmp_path, [A100, V100._replace(name="V100, PCIe"), P100])
    report = query(tmp_path)
    assert report.gpus["cuda:1"] == Gpu(uuids[1], 32268 << 20, 32 << 30, "7.0", "V100, PCIe")
    assert (len(report.gpus), report.driver, report.error) == (3, "580.65.06", ())
    chosen = query(tmp_path, CUDA_VISIBLE_DEVICES=f"1,{uuids[0][:-2]},-1,2").gpus
    assert [gpu.uuid for gpu in chosen.values()] == [uuids[1], uuids[0]]
    assert nvidia_smi.narrow_visible({"CUDA_VISIBLE_DEVICES": "4, 6,7"}, [1, 0]) == "6,4"


@pytest.mark.processes
def test_a_driver_that_does_not_report_compute_capability(tmp_path):
    write_nvidia_smi(tmp_path, [V100], "470.57.02")
    report = query(tmp_path)
    assert (report.gpus["cuda:0"].name, report.driver) == ("Tesla V100", "470.57.02")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("script", "has_devices", "expected"),
    [
        (f"echo '{MISMATCH}'; exit 18", False, f"nvidia-smi failed: {MISMATCH} .*reboot"),
        ("exec /bin/sleep 60", False, "did not answer within 0.5 s"),
        ("exit 9", False, "failed: exit code 9"),
        ("echo No devices were found; exit 6", True, "No devices were found"),
        ("echo No devices were found; exit 6", False, "^$"),
        (None, True, "has GPUs .*nvidia0.*not on its PATH"),
        (None, False, "^$"),
    ],
)
def test_a_failing_nvidia_smi_is_named(tmp_path, monkeypatch, script, has_devices, expected):
    monkeypatch.setattr(nvidia_smi, "_TIMEOUT_SECONDS", 0.5 if "answer" in expected else 30)
    monkeypatch.setattr(nvidia_smi, "_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*")
    if has_devices:
        (tmp_path / "nvidia0").touch()
    if script:
        write_command(tmp_path, "nvidia-smi", script)
    assert re.search(expected, " ".join(query(tmp_path).error))
    assert query(tmp_path, CUDA_VISIBLE_DEVICES="") == GpuReport({})


@pytest.mark.processes
def test_a_forward_compatibility_package_stands_in_for_an_old_driver(tmp_path):
    write_nvidia_smi(tmp_path, [A100], "535.104.05")
    (tmp_path / "libcuda.so.580.65.06").touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.65.06")
    without = hardware.resources_with(query(tmp_path), CUDA_13)
    assert without["gpus"] == {}
    assert "needs driver 580 or newer, but the driver is 535.104.05" in without["gpu_error"][0]
    assert "torch==2.10.0" in without["gpu_error"][1]
    compatible = hardware.resources_with(
        query(tmp_path, LD_LIBRARY_PATH=f"/no:{tmp_path}"), CUDA_13
    )
    assert (list(compatible["gpus"]), compatible["gpu_error"]) == (["cuda:0"], [])


@pytest.mark.parametrize(
    ("build", "driver", "capability", "expected"),
    [
        (pypi_build("2.10.0", "x86_64"), "525.60.13", "8.9", None),
        (pypi_build("2.10.0", "x86_64"), "520.61.05", "8.9", "needs driver 525"),
        (pypi_build("2.10.0", "x86_64"), "580.1", "6.1", "no kernels"),
        (pypi_build("2.7.1", "x86_64"), "580.1", "12.0", "no kernels"),
        (pypi_build("2.10.0", "aarch64"), "580.1", "9.0", "is a CPU build"),
        (pypi_build("2.19.0", "x86_64"), "575.1", "9.0", "needs driver 580"),
        (TorchBuild("3.0", "14.0"), "610.1", "13.0", None),
        (CUDA_13, "580.1", "7.0", "no kernels"),
        (TorchBuild("2.8", "12.9", None, ["sm_80", "compute_90"]), "580.1", "12.0", None),
        (TorchBuild("2.8", "12.9", None, ["sm_86", "sm_100a"]), "580.1", "10.3", "no kernels"),
        (TorchBuild("2.8", "12.9", None, ["sm_86", "sm_100a"]), "580.1", "8.0", "no kernels"),
    ],
)
def test_which_builds_run_where(build, driver, capability, expected):
    reason = why_unusable(build, GpuReport({}, driver), Gpu("GPU-a", capability=capability))
    assert expected in reason if expected else reason is None


@pytest.mark.processes
def test_busy_and_unusable_gpus_are_told_apart(tmp_path):
    write_nvidia_smi(tmp_path, [P100, A100._replace(used_mib=40_000), A100])
    found = hardware.resources_with(query(tmp_path), CUDA_13)
    assert (list(found["gpus"]), found["busy"]) == (["cuda:1", "cuda:2"], ["cuda:1"])
    assert (list(found["unusable"]), found["gpu_error"]) == (["cuda:0"], [])


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_the_architectures_are_read_without_importing_torch():
    assert torch_builds.installed_architectures() == torch._C._cuda_getArchFlags().split()


@pytest.mark.parametrize("place", ["system", "home", "variable", "comment"])
def test_an_interface_in_nccls_own_files_wins(tmp_path, monkeypatch, place):
    files = {name: tmp_path / name for name in ("system", "variable")}
    files |= dict.fromkeys(["home", "comment"], tmp_path / ".nccl.conf")
    monkeypatch.setattr(socket_interface, "_SYSTEM_NCCL_CONF", files["system"])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_CONF_FILE", str(files[place]) if place == "variable" else "")
    comment = "#" if place == "comment" else ""
    files[place].write_text(f"NCCL_DEBUG=WARN\n{comment}NCCL_SOCKET_IFNAME=ib0\n")
    nccl = {"NCCL_SOCKET_IFNAME": "=lo"} if comment else {}
    assert socket_interface.interface_defaults("127.0.0.1") == {"GLOO_SOCKET_IFNAME": "lo", **nccl}
