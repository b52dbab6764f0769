"""The order in which a host's addresses are tried."""

from dlctl.hosts.addresses import rank_addresses


def network(stack, *addresses, ssh=None, fast=()):
    interfaces = [
        {
            "name": f"eth{number}",
            "address": address.split("/")[0],
            "prefix": int(address.split("/")[1]),
            "speed": 25000 if address in fast else 1000,
        }
        for number, address in enumerate(["127.0.0.1/8", "fe80::1/64", *addresses])
    ]
    return {"stack": stack, "ssh_address": ssh, "interfaces": interfaces}


def test_a_shared_private_network_comes_before_the_one_that_ssh_used():
    ranked = rank_addresses(
        {
            "a": network("a", "172.17.0.1/16", "8.8.4.1/24", "10.0.0.1/24", ssh="8.8.4.1"),
            "b": network("b", "172.17.0.1/16", "8.8.4.2/24", "10.0.0.2/24", "192.168.9.1/24"),
        }
    )
    assert ranked == {"a": ["10.0.0.1", "8.8.4.1"], "b": ["10.0.0.2", "8.8.4.2", "192.168.9.1"]}


def test_the_faster_of_two_shared_networks():
    hosts = {
        name: network(name, f"10.0.0.{n}/24", f"10.9.0.{n}/24", fast=[f"10.9.0.{n}/24"])
        for n, name in enumerate("ab", 1)
    }
    assert rank_addresses(hosts)["b"] == ["10.9.0.2", "10.0.0.2"]


def test_routed_hosts_start_from_the_address_that_ssh_used():
    hosts = {"a": network("a", "192.168.122.1/24", "10.1.0.1/24", ssh="10.1.0.1")}
    assert rank_addresses(hosts | {"b": network("b", "10.2.0.1/24")})["a"][0] == "10.1.0.1"


def test_one_machine_under_several_names_stays_on_loopback():
    hosts = {"localhost": network("m", "10.0.0.1/24"), "me": network("m", "10.0.0.1/24")}
    assert rank_addresses(hosts) == {"localhost": ["127.0.0.1"], "me": ["127.0.0.1"]}
