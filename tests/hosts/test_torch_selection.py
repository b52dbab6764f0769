"""Which torch a host keeps or gets, and which hosts are refused. Real agents probe fake hosts."""

import copy

import pytest

from dlctl.agent.probe.torch_builds import TorchBuild
from dlctl.errors import HostError
from dlctl.hosts.environment import torch_selection
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.environment.torch_selection import check_torch_is_recent, choose_torch
from tests.support.gpu_hosts import A100, B200, NGC, P100, V100, GpuHost, probed

pytestmark = pytest.mark.processes

KINDS = {
    "cpu": {},
    "new": {"cards": [A100]},
    "r535": {"cards": [A100], "driver": "535.104.05"},
    "r470": {"cards": [A100], "driver": "470.57.02"},
    "v100": {"cards": [V100]},
    "p100": {"cards": [P100]},
    "b200": {"cards": [B200]},
    "ngc": {"cards": [A100], "torch": NGC, "cuda": "12.9"},
    "rocm": {"torch": "2.8.0+rocm6.4", "hip": "6.4"},
    "old": {"cards": [A100], "torch": "2.4.1+cu121", "cuda": "12.1"},
    "cu118": {"cards": [A100], "torch": "2.7.1+cu118", "cuda": "11.8", "nccl": "2.21.5"},
    "cu130": {"cards": [A100], "torch": "2.13.0+cu130", "cuda": "13.0", "nccl": "2.29.7"},
    "future": {"cards": [A100], "torch": "2.19.1+cu134", "cuda": "13.4", "nccl": "2.40.1"},
}


@pytest.fixture(scope="module")
def hosts_of(tmp_path_factory):
    known = {}

    def hosts_of(names, requirements=()):
        for name in set(names.split()) - known.keys():
            fake_host = GpuHost(tmp_path_factory.mktemp(name), **KINDS[name])
            with probed(fake_host.settings(), name=name) as known[name]:
                known[name].facts["markers"]["platform_machine"] = "x86_64"
        hosts = [copy.copy(known[name]) for name in names.split()]
        for host in hosts:
            host.requirements = HostRequirements(lines=requirements)
        return hosts

    return hosts_of


@pytest.fixture(autouse=True)
def launcher_has_2_13(monkeypatch):
    monkeypatch.setattr(torch_selection, "installed_build", lambda: TorchBuild("2.13.0+cpu"))


def choose(hosts):
    for host in hosts:
        check_torch_is_recent(host)
    return choose_torch(hosts, [host.name for host in hosts])


@pytest.mark.parametrize(
    ("names", "requirements", "version"),
    [
        ("ngc", [], None),
        ("ngc", ["torch>=2.8", "torch==2.6.0; python_version < '3'"], None),
        ("rocm", ["torch==2.8.0"], None),
        ("cu118", ["torch==2.7.1+cu118"], None),
        ("ngc", ["torch==2.8.0"], "2.8.0"),
        ("old", ["torch>=2.6"], "2.13.0"),
        ("cpu new", [], "2.13.0"),
        ("new r535", [], "2.10.0"),
        ("v100 b200", [], "2.10.0"),
        ("p100", [], "2.7.1"),
        ("new", ["torchvision==0.23.0"], "2.8.0"),
        ("new ngc", [], "2.8.0"),
        ("new future", [], "2.19.1"),
        ("r470", ["torch==2.7.1+cu118"], "2.7.1+cu118"),
        ("v100", ["--index-url http://localhost/cu126", "torch==2.13.0"], "2.13.0"),
    ],
)
def test_the_version_to_install(hosts_of, names, requirements, version):
    assert choose(hosts_of(names, requirements)) == version


@pytest.mark.parametrize(
    ("names", "requirements", "message"),
    [
        ("old", [], r"old: .* has torch 2.4.1\+cu121, and dlctl needs 2.6 .*torch==2.13.0"),
        ("old", ["torch>=2"], "has torch 2.4.1"),
        ("new", ["torch==2.5.1"], "asks for torch 2.5.1, and dlctl needs 2.6"),
        ("new", ["torch<2.5"], "asks for torch 2.4.1"),
        ("r470", [], "r470: no torch release from PyPI suits it: .* the driver is 470.57.02"),
        ("p100 b200", [], "p100: no torch release from PyPI suits it and its peers"),
        ("r535 cu130", [], "r535: it needs the torch release of cu130.*driver 580.*torch==2.10.0"),
        ("r535 future", [], "torch 2.19.1 .*needs driver 580"),
        ("v100", ["torch==2.13.0"], "requirements asks for .*no kernels for its Tesla V100"),
        ("ngc cu130", [], r"versions differ: 2.8.0a0\+\S+ on ngc; 2.13.0\+cu130 on cu130"),
        ("ngc rocm", [], "CUDA and ROCm builds of torch cannot train together"),
        ("cu118 new", [], "NCCL 2.21.5 on cu118; 2.7.1 with NCCL 2.26.2 on new.*torch==2.13.0"),
    ],
)
def test_unsuitable_hosts_are_refused(hosts_of, names, requirements, message):
    with pytest.raises(HostError, match=f"(?s){message}"):
        choose(hosts_of(names, requirements))


@pytest.mark.parametrize("names", ["cu118 new", "ngc rocm", "ngc cu130"])
def test_builds_need_not_match_for_serving(hosts_of, names):
    version = torch_selection.choose_torch(hosts_of(names), names.split(), distributed=False)
    assert version == ("2.7.1" if "new" in names else None)


def test_gpus_do_not_limit_the_torch_of_a_run_on_cpus(hosts_of):
    assert choose_torch(hosts_of("r470"), []) == "2.13.0"
    assert choose_torch(hosts_of("cu118 new"), []) == "2.7.1"


def test_a_suitable_build_is_preferred_when_the_devices_are_not_known(hosts_of):
    assert choose_torch(hosts_of("r535"), None) == "2.10.0"
    assert choose_torch(hosts_of("r470"), None) == "2.13.0"
