"""Only a holder of the key gets a connection, and no message can be changed or replayed."""

import contextlib
import queue
import random
import socket

import pytest

from dlctl.agent import network
from dlctl.protocol.keyed_socket import KeyedListener, KeyedSocket, WrongKeyError


@pytest.fixture
def echo():
    def serve(connection):
        try:
            while True:
                received.put(message := connection.receive())
                connection.send(message)
        except WrongKeyError as error:
            received.put(error)

    received = queue.SimpleQueue()
    listener = KeyedListener(network.listen("127.0.0.1", 0), "key", serve)
    yield (listener.address, listener.port), received
    listener.close()


class Tap:
    """A socket that remembers what is sent through it, and can change that first."""

    def __init__(self, link):
        self.sent, self.change, self._link = [], bytes, link

    def sendall(self, data):
        self.sent.append(data)
        self._link.sendall(self.change(data))

    def __getattr__(self, name):
        return getattr(self._link, name)


def answer_to(address, data):
    with socket.create_connection(address, 5) as link, contextlib.suppress(ConnectionError):
        link.sendall(data)
        return b"".join(iter(lambda: link.recv(4096), b""))
    return b""


def test_messages_and_streams_arrive_whole(echo):
    data = random.Random(0).randbytes(100_000)
    with contextlib.closing(KeyedSocket.connect(echo[0], "key", 5)) as connection:
        connection.send(b"")
        assert connection.receive() == b""
        connection.sendall(data)
        assert connection.recv(7) + connection.recv(10**6) == data


def test_a_stranger_is_told_nothing(echo):
    address, received = echo
    with pytest.raises(WrongKeyError):
        KeyedSocket.connect(address, "guess", 5)
    assert answer_to(address, bytes(200)) == b""
    assert received.empty()


def test_a_recorded_connection_cannot_be_played_again(echo):
    address, received = echo
    with socket.create_connection(address, 5) as link:
        connection = KeyedSocket(tap := Tap(link), "key", is_server=False)
        connection.send(b"start a task")
        assert (connection.receive(), received.get()) == (b"start a task",) * 2
        link.sendall(tap.sent[-1])
        assert isinstance(received.get(timeout=5), WrongKeyError)
    assert b"start a task" not in answer_to(address, b"".join(tap.sent))
    assert received.empty()


def test_a_changed_message_is_refused(echo):
    with socket.create_connection(echo[0], 5) as link:
        connection = KeyedSocket(tap := Tap(link), "key", is_server=False)
        tap.change = lambda data: data.replace(b"list", b"kill")
        connection.send(b"list")
        assert isinstance(echo[1].get(timeout=5), WrongKeyError)


def test_idle_strangers_do_not_keep_a_holder_out(echo):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(echo[0], 5)) for _ in range(300)]
        with contextlib.closing(KeyedSocket.connect(echo[0], "key", 5)) as connection:
            connection.send(b"in")
            assert connection.receive() == b"in"
        assert idle[0].recv(1) == b""
