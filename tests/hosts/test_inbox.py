"""The launcher's inbox."""

from dlctl.hosts.inbox import Inbox


def record(host):
    return {"type": "output", "host": host, "spool": ["birth", 1]}


def test_the_latest_heartbeat_overtakes_output():
    inbox = Inbox()
    inbox.put(record("a"))
    for number in range(100):
        inbox.put({"type": "pulses", "host": "a", "pulses": [number]})
    assert [inbox.get()["pulses"], inbox.get(), inbox.empty()] == [[99], record("a"), True]


def test_a_host_is_acknowledged_once_its_own_records_are_taken():
    inbox, acknowledged = Inbox(), []
    for host in "aab":
        inbox.put(record(host))
    for host in "abc":
        inbox.when_taken(host, lambda host=host: acknowledged.append(host))
    seen = ["".join(acknowledged)]
    while not inbox.empty():
        inbox.get()
        seen.append("".join(acknowledged))
    assert seen == ["c", "c", "ca", "cab"]
