"""What real pip and uv install beside a host's torch, from a package index in a folder."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import uv

from dlctl.errors import HostError
from dlctl.hosts.environment.install import install
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.environment.torch_selection import choose_torch
from tests.support.gpu_hosts import NGC, GpuHost, probed, torch_files, write_package
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.processes

VERSIONS = """
import importlib, importlib.util, json
names = ["torch", "torchvision", "torchaudio", "timm", "xformers"]
names = filter(importlib.util.find_spec, names)
print(json.dumps({name: importlib.import_module(name).__version__ for name in names}))
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")

    def add(name, version, *needs):
        files = {f"{name}/__init__.py": f"__version__ = {version!r}"}
        write_wheel(folder, name, version, files, needs)

    for torch, vision in (("2.6.0", "0.21.0"), ("2.8.0", "0.23.0"), ("2.10.0", "0.25.0")):
        write_wheel(folder, "torch", torch, torch_files(torch))
        add("torchvision", vision, f"torch=={torch}")
        add("torchaudio", torch, f"torch=={torch}")
        add("xformers", f"0.{torch}", f"torch=={torch}")
    add("torchaudio", "2.11.0")  # like the real wheel, it does not say that it needs torch 2.11
    add("timm", "1.0", "torch>=2.6", "torchvision")
    return folder


@pytest.fixture(params=["pip", "uv"])
def install_on(request, index, monkeypatch):
    """A function that installs requirements on a host, and returns what a task would import."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "PYTHONPATH"))]:
        monkeypatch.delenv(name)
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), "PIP_CONFIG_FILE": os.devnull}
    if request.param == "uv":
        variables = {"UV_FIND_LINKS": str(index), "UV_OFFLINE": "1", "PIP_CONFIG_FILE": os.devnull}
        variables["PATH"] = os.path.dirname(uv.find_uv_bin())

    def install_on(fake_host, *requirements):
        with probed(fake_host.settings(variables), HostRequirements(lines=requirements)) as host:
            install(host, choose_torch([host], []), print)
        python = host.facts["python"]
        installers = Path(python).parents[1].glob("lib/*/*/*.dist-info/INSTALLER")
        assert {path.read_text().strip() for path in installers} == {request.param}
        return json.loads(subprocess.check_output([python, "-c", VERSIONS])), host.facts

    return install_on


def test_a_vendors_torch_and_torchvision_stay(tmp_path, install_on):
    host = GpuHost(tmp_path, torch=NGC)
    write_package(host.libraries, "torchvision", "0.22.0a0")
    versions, facts = install_on(host, "torch>=2.8", "timm", "torchaudio", "xformers")
    assert versions == {
        "torch": NGC,
        "torchvision": "0.22.0a0",
        "torchaudio": "2.8.0",
        "timm": "1.0",
        "xformers": "0.2.8.0",
    }
    assert facts["packages"]["torch"] == NGC


def test_a_requirement_that_needs_another_torch_is_refused(tmp_path, install_on):
    with pytest.raises(HostError, match=r"(?s)cannot install xformers.*torch 2.6.0\+cu124 is kept"):
        install_on(GpuHost(tmp_path, torch="2.6.0+cu124"), "xformers==0.2.10.0")


def test_a_pinned_torch_comes_with_a_matching_torchvision(tmp_path, install_on):
    host = GpuHost(tmp_path, torch="2.6.0+cu124")
    write_package(host.libraries, "torchvision", "0.21.0", needs=["torch (==2.6.0)"])
    write_package(host.libraries, "xformers", "0.2.6.0", needs=["torch==2.6.0"])
    versions, facts = install_on(host, "torch==2.8.0")
    assert versions == {"torch": "2.8.0", "torchvision": "0.23.0"}
    assert facts["hidden_packages"] == ["xformers"]
    versions, facts = install_on(host, "torch==2.8.0", "xformers")
    assert (versions["xformers"], facts["hidden_packages"]) == ("0.2.8.0", [])
    original = json.loads(subprocess.check_output([host.python, "-c", VERSIONS]))
    assert original == {"torch": "2.6.0+cu124", "torchvision": "0.21.0", "xformers": "0.2.6.0"}
