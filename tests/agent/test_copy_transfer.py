"""A copy of outputs arrives whole or not at all, and only from a holder of the key."""

import contextlib
import hashlib
import json
import socket

import pytest

from dlctl.agent import network
from dlctl.agent.scripts.copy_transfer import CopyReceiver, folder_of_copy, read_copy, send_copy
from dlctl.protocol.keyed_socket import KeyedSocket, WrongKeyError


@pytest.fixture
def send(tmp_path):
    listener = network.listen("127.0.0.1", 0)
    receiver = CopyReceiver(listener, "key", tmp_path / folder_of_copy("h/1"))

    def send(contents, key="key", changed=None):
        entries, files = {}, {}
        for name, data in contents.items():
            digest = hashlib.sha256(data).hexdigest()
            entries[name], files[digest] = ["file", 0o600, 0, digest, len(data)], tmp_path / digest
            files[digest].write_bytes(changed or data)
        return send_copy(listener.getsockname(), key, {"entries": entries}, files)

    send.address = listener.getsockname()
    yield send
    receiver.close()


def held(tmp_path):
    folder = tmp_path / folder_of_copy("h/1")
    found = {
        n: (folder / e[3]).read_bytes() for n, e in read_copy(tmp_path, "h/1")["entries"].items()
    }
    assert len(list(folder.iterdir())) == len(found) + 1
    return found


def test_only_new_contents_travel_and_old_ones_are_deleted(send, tmp_path):
    large = bytes(3_000_000)
    assert send({"a": large, "b": b"old", "empty": b""}) == len(large) + 3
    assert send({"renamed": large, "b": b"newer"}) == 5
    assert held(tmp_path) == {"renamed": large, "b": b"newer"}


def test_a_file_that_changes_on_the_way_replaces_nothing(send, tmp_path):
    send({"a": b"whole"})
    with pytest.raises(ValueError, match="changed while"):
        send({"a": b"next"}, changed=b"ne")
    assert held(tmp_path) == {"a": b"whole"}


@pytest.mark.parametrize("bytes_on_the_wire", [b"evil", b"ne"], ids=["replaced", "cut off"])
def test_bytes_that_the_network_has_changed_replace_nothing(send, tmp_path, bytes_on_the_wire):
    send({"a": b"whole"})
    entry = ["file", 0o600, 0, hashlib.sha256(b"next").hexdigest(), 4]
    with contextlib.closing(KeyedSocket.connect(send.address, "key", 10)) as connection:
        connection.send(json.dumps({"entries": {"a": entry}}).encode())
        connection.receive()
        connection.send(b"4")
        connection.link.sendall(bytes_on_the_wire)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(100):
            pass
    assert held(tmp_path) == {"a": b"whole"}


def test_a_stranger_changes_nothing(send, tmp_path):
    send({"a": b"whole"})
    with pytest.raises(WrongKeyError):
        send({"a": b"planted"}, key="guess")
    with socket.create_connection(send.address) as stranger:
        stranger.sendall(b"\x7f" * 64)
    assert send({"a": b"whole"}) == 0
    assert held(tmp_path) == {"a": b"whole"}
