"""The store with a key answers as torch's TCPStore does, but only to holders of the key."""

import random
from datetime import timedelta

import pytest
import torch.distributed as dist

from dlctl.agent import network
from dlctl.concurrency import run_in_thread
from dlctl.distributed.keyed_store import KeyedStore, KeyedStoreServer
from dlctl.protocol.keyed_socket import WrongKeyError
from dlctl.torch_compat import store_on


@pytest.fixture
def served():
    listener = network.listen("127.0.0.1", 0)
    address, server = listener.getsockname(), KeyedStoreServer(listener, "key")
    client = KeyedStore(address, "key", 5)
    yield server, address, client
    client.close()
    server.close()


def test_it_answers_as_a_tcp_store_does(served):
    plain, rng = store_on(network.listen("127.0.0.1", 0)), random.Random(0)
    # A PrefixStore makes the calls from C++, as gloo and NCCL do.
    theirs, ours = dist.PrefixStore("p", plain), dist.PrefixStore("p", served[2])
    for _ in range(500):
        key, value = rng.choice("abc"), rng.choice(["", "1", "20"])
        calls = [("check", [key, "a"]), ("delete_key", key), ("set", key, value or "3")]
        calls += [("add", key, rng.randint(-2, 9)), ("compare_set", key, value, "20")]
        name, *arguments = rng.choice(calls + [("get", key)] * theirs.check([key]))
        assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments), name
    assert ours.num_keys() == sum(theirs.check([key]) for key in "abc")


def test_a_call_that_waits_holds_up_no_other(served):
    store = dist.PrefixStore("p", served[2])
    copy = store.clone() if hasattr(store, "clone") else store
    waiting = run_in_thread(copy.get, "id")
    with pytest.raises(dist.DistStoreError, match="id"):
        store.wait(["id"], timedelta(seconds=0.05))
    store.set("id", b"\xff\0")
    assert waiting.result(5) == b"\xff\0"


def test_a_store_that_has_stopped_is_a_lost_peer(served):
    server, address, client = served
    with pytest.raises(WrongKeyError):
        KeyedStore(address, "guess", 5)
    client.set("a", "1")
    server.close()
    with pytest.raises(dist.DistNetworkError):
        dist.PrefixStore("p", client).get("a")
