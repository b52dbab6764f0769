"""The provisioning steps, the backend interface and the claim on GPUs, with real local agents."""

import contextlib

import pytest

from dlctl.agent.gpu_locks import GpuLocks
from dlctl.backends import connector
from dlctl.backends.local import LocalBackend
from dlctl.errors import HostError
from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.provision import Provisioner, Reprovisioner
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings
from tests.support.gpu_hosts import A100, GpuHost

pytestmark = pytest.mark.processes

NO_IMPORTS = HostRequirements(libraries={}, preload_modules=[])


@pytest.fixture
def backend_calls(monkeypatch):
    """Add a backend whose hosts are all on this machine, and return the calls that it gets."""
    calls = []

    class NodeBackend(LocalBackend):
        def handles(self, host, settings):
            return host.startswith("node")

        def allocate(self, launch_id, hosts):
            calls.append(("allocate", *hosts))

        def open(self, host, settings, command):
            calls.append(("open", host))
            return super().open(host, settings, command)

        def release(self, launch_id):
            calls.append(("release",))

    monkeypatch.setattr(connector, "BACKENDS", (NodeBackend, LocalBackend))
    return calls


def fleet_of(settings):
    return contextlib.closing(Fleet(settings, NO_IMPORTS, connector.Connector(), Interrupts()))


def test_a_backend_allocates_and_releases_its_hosts_once(backend_calls):
    with fleet_of({"node1": HostSettings(), "localhost": HostSettings()}) as fleet:
        Provisioner(fleet).provision()
        Reprovisioner(fleet, fleet.hosts["node1"]).provision()
    fleet.close()
    opened = ("open", "node1")
    assert backend_calls == [("allocate", "node1"), opened, opened, ("release",)]


def test_the_hosts_of_a_detached_run_are_not_released(backend_calls):
    with fleet_of({"node1": HostSettings()}) as fleet:
        fleet.allocate()
        fleet.leave_agents_running()
    assert backend_calls == [("allocate", "node1")]


def test_one_gpu_that_is_in_use_leaves_all_others_unclaimed(backend_calls, tmp_path):
    build = {"torch": "2.13.0+cu130", "cuda": "13.0"}
    hosts = {name: GpuHost(tmp_path / name, [A100] * 2, **build) for name in ("node1", "node2")}
    *free, taken = [uuid for host in hosts.values() for uuid in host.uuids]
    other_run = GpuLocks()
    assert other_run.acquire(taken)
    with fleet_of({name: host.settings() for name, host in hosts.items()}) as fleet:
        provisioner = Provisioner(fleet)
        provisioner.gpus = {name: ["cuda:0", "cuda:1"] for name in hosts}
        with pytest.raises(HostError, match="node2: another dlctl run is using cuda:1"):
            provisioner.provision()
        assert not any(map(other_run.is_held_elsewhere, free))
        other_run.release(taken)
        provisioner.claim_gpus()
        assert all(map(other_run.is_held_elsewhere, [*free, taken]))
