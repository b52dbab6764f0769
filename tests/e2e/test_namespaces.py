"""Training on hosts in separate network namespaces, where dlctl must find the right interface."""

import pytest
from safetensors.torch import load_file

from tests.support.command import events_of
from tests.support.lab import Lab
from tests.support.namespaces import Network
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.slow

TRAIN = ["train", "run.yaml", "--run-dir", "out", "--no-memory-check"]


@pytest.fixture
def network():
    with Network() as network:
        yield network


def test_the_interface_that_reaches_the_peers_is_found(network, tmp_path, project):
    for number, node in enumerate(["head", "h1", "h2"], 1):
        # eth0 looks best, as all hosts are in its private subnet, but it connects to no one.
        network.plug(node, "eth0", f"10.1.0.{number}/24", f"own{node}")
        network.plug(node, "dock0", "172.17.0.1/16", f"dock{node}")
        network.plug(node, "eth1", f"10.2.0.{number}/24", "data")
    with Lab(tmp_path / "lab", hosts=[], prefix=network.inside("head")) as lab:
        lab.add_host("h1", address="10.2.0.2", prefix=network.inside("h1"))
        lab.add_host("h2", address="10.2.0.3", prefix=network.inside("h2"))
        outcome = lab.dlctl(*TRAIN, "--hosts", "localhost,h1,h2", cwd=project)
    assert outcome.code == 0, outcome
    addresses = [event["address"] for event in events_of(project / "out", "host")]
    assert addresses == ["10.2.0.1", "10.2.0.2", "10.2.0.3"]
    weights = load_file(project / "out/model.safetensors")
    assert_same_weights(weights, train_plainly(nets.mlp, sets.points(), 12))


def test_hosts_that_cannot_reach_each_other_are_named(network, tmp_path, project):
    with Lab(tmp_path / "lab", hosts=[], prefix=network.inside("head")) as lab:
        for number in (1, 2):
            network.plug("head", f"eth{number}", f"10.{number}.0.1/24", f"link{number}")
            network.plug(f"h{number}", "eth0", f"10.{number}.0.2/24", f"link{number}")
            lab.add_host(
                f"h{number}", address=f"10.{number}.0.2", prefix=network.inside(f"h{number}")
            )
        partitioned = lab.dlctl(*TRAIN, "--hosts", "h1,h2", cwd=project)
        foreign = "cluster.hosts.h1.address=10.2.0.2"
        mistaken = lab.dlctl(*TRAIN, "--hosts", "h1", "--set", foreign, cwd=project)
    assert partitioned.code == mistaken.code == 4
    assert "10.1.0.2 from h2: network is unreachable" in partitioned.stderr
    assert "10.2.0.2 from h1: network is unreachable" in partitioned.stderr
    assert "set its address to one of its own (10.1.0.2)" in mistaken.stderr
