"""The order of messages in the launcher's inbox, and its flow control."""

from dlctl.hosts.inbox import Inbox


def output_event(host):
    return {"type": "output", "host": host, "spool": ["spool-id", 1]}


def test_the_latest_heartbeat_overtakes_output():
    inbox = Inbox()
    inbox.put(output_event("a"))
    for number in range(100):
        inbox.put({"type": "pulses", "host": "a", "pulses": [number]})
    assert [inbox.get()["pulses"], inbox.get(), inbox.empty()] == [[99], output_event("a"), True]


def test_a_host_is_acknowledged_once_its_events_are_taken():
    inbox, acknowledged = Inbox(), []
    for host in "aab":
        inbox.put(output_event(host))
    for host in "abc":
        inbox.when_taken(host, lambda host=host: acknowledged.append(host))
    seen = ["".join(acknowledged)]
    while not inbox.empty():
        inbox.get()
        seen.append("".join(acknowledged))
    assert seen == ["c", "c", "ca", "cab"]
