"""Tests that compare the probes of this machine with what psutil and torch report."""

import psutil
import torch

from dlctl.agent import network
from dlctl.agent.probe import hardware


def test_the_torch_build_is_read_without_importing_it():
    build = hardware.torch_build()
    assert (build["version"], build.get("cuda")) == (torch.__version__, torch.version.cuda)


def test_memory_and_cores_are_within_the_machines():
    assert 0 < hardware.available_memory() <= psutil.virtual_memory().total
    assert 1 <= hardware.cores() <= psutil.cpu_count()


def test_interfaces_agree_with_psutil():
    known = {
        (name, each.address.partition("%")[0])
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
    }
    found = list(network.interfaces())
    assert {(each["name"], each["address"]) for each in found} <= known
    assert [each["prefix"] for each in found if each["address"] == "127.0.0.1"] == [8]
