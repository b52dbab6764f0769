"""This module builds hosts in network namespaces, joined by bridges with no route outside."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess

import pytest

from tests.support.lab import Lab


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    """This is a set of network namespaces (nodes) and the bridges between them."""

    def __init__(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        self._name = f"dlctl{secrets.token_hex(3)}"
        self._nodes, self._bridges = [], set()
        try:
            self._node("switch")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")

    def plug(self, node, interface, address, bridge):
        """Give the node an interface on a bridge. A node or bridge is created when first named."""
        own, switch, port = self._node(node), self._node("switch"), f"{node}-{interface}"
        if bridge not in self._bridges:
            self._bridges.add(bridge)
            ip("-n", switch, "link", "add", bridge, "up", "type", "bridge")
        ip("-n", switch, "link", "add", port, "type", "veth", "peer", interface, "netns", own)
        ip("-n", switch, "link", "set", port, "master", bridge, "up")
        ip("-n", own, "address", "add", address, "dev", interface)
        ip("-n", own, "link", "set", interface, "up")

    def inside(self, node):
        """Return the prefix that runs a command on the node."""
        return [shutil.which("ip"), "netns", "exec", self._node(node)]

    def limit(self, node, rate, burst="256kb"):
        """Limit the node's eth0 to a rate such as 100mbit, in both directions.

        After a pause, `burst` bytes pass at once. A rate of None removes the limit.
        """
        shaping = ["tbf", "rate", rate, "burst", burst, "latency", "50ms"] if rate else ["pfifo"]
        self._shape("switch", f"{node}-eth0", *shaping)
        self._shape(node, "eth0", *shaping)

    def delay(self, node, time, rate):
        """Delay what the node sends by a time such as 50ms. Return False if netem is missing."""
        try:
            self._shape(node, "eth0", "netem", "delay", time, "rate", rate, "limit", "10000")
        except subprocess.CalledProcessError:
            return False
        return True

    def _shape(self, node, device, *qdisc):
        tc = ["tc", "qdisc", "replace", "dev", device, "root", *qdisc]
        ip("netns", "exec", self._node(node), *tc)

    def cut(self, node):
        """Drop the node's packets silently."""
        ip("-n", self._node("switch"), "link", "set", f"{node}-eth0", "nomaster")

    def mend(self, node, bridge):
        ip("-n", self._node("switch"), "link", "set", f"{node}-eth0", "master", bridge)

    def processes_of(self, node):
        listing = subprocess.check_output(["ip", "netns", "pids", self._node(node)], text=True)
        return list(map(int, listing.split()))

    def _node(self, node):
        name = f"{self._name}-{node}"
        if name not in self._nodes:
            ip("netns", "add", name)
            self._nodes.append(name)
            ip("-n", name, "link", "set", "lo", "up")
        return name

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name in self._nodes:
            ip("netns", "delete", name)


class NetworkLab(Lab):
    """This is a lab whose launcher and hosts are each in a namespace, on one bridge."""

    def __init__(self, folder, hosts=("h1", "h2")):
        self.network = Network()
        self.addresses = {node: f"10.77.0.{n}" for n, node in enumerate(["head", *hosts], 1)}
        for node, address in self.addresses.items():
            self.network.plug(node, "eth0", f"{address}/24", "lan")
        super().__init__(folder, hosts=[], prefix=self.inside("head"))
        for name in hosts:
            self.add_host(name, address=self.addresses[name], prefix=self.inside(name))

    def inside(self, node):
        """Return the prefix that runs a command on a host, with its address as its hostname."""
        naming = ["/bin/sh", "-c", f'hostname {self.addresses[node]}; exec "$@"', "sh"]
        return [*self.network.inside(node), shutil.which("unshare"), "--uts", *naming]

    def cut(self, node):
        self.network.cut(node)

    def mend(self, node):
        self.network.mend(node, "lan")

    def part(self, first, second, verb="add"):
        """Partition these two hosts from each other only. The verb `delete` undoes it."""
        for node, other in (first, second), (second, first):
            nowhere = ["lladdr", "02:00:00:00:00:99"] if verb == "add" else []
            change = ["replace" if verb == "add" else verb, self.addresses[other], *nowhere]
            ip(*self.network.inside(node)[1:], "ip", "neighbour", *change, "dev", "eth0")

    def crash(self, host):
        self.cut(host)
        while processes := self.network.processes_of(host):
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
        self.servers[host].stop()

    def boot(self, host):
        self.servers[host].start()
        self.mend(host)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.network.__exit__(*exception)
