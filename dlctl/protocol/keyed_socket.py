"""TCP connections that admit only holders of a key. Every port that dlctl opens uses them.

Both ends first prove that they have the key, by HMAC-SHA256 of each other's random numbers. The
listener sends nothing to a peer that has not. Each message then carries an HMAC of its content and
its position, so none can be forged, changed or replayed. Messages are not encrypted.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import struct
import threading
from collections.abc import Callable

from .frames import MAX_FRAME_BYTES, read_exactly

_NONCE_BYTES = _MAC_BYTES = 32
_LENGTH = struct.Struct(">I")
_PIECE_BYTES = 1 << 20
_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 256


class WrongKeyError(ConnectionError):
    """The peer has not proved that it has the key, or a message was changed on the way."""


def derive_key(key: str, purpose: str) -> str:
    """Return a key that is good for one purpose only. The purpose need not be secret."""
    return _mac(key.encode(), purpose.encode()).hex()


class KeyedSocket:
    """A connection whose peer has the key. One thread may send while another receives.

    `send` and `receive` carry messages. `sendall` and `recv` treat those as a stream of bytes.
    """

    def __init__(self, link: socket.socket, key: str, *, is_server: bool) -> None:
        self.link = link
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session = (self._accept_handshake if is_server else self._start_handshake)(key.encode())
        keys = _mac(session, b"to the client"), _mac(session, b"to the server")
        self._send_key, self._receive_key = keys if is_server else reversed(keys)
        self._sent = self._received = 0
        self._unread = memoryview(b"")

    @classmethod
    def connect(cls, address: tuple[str, int], key: str, timeout: float) -> KeyedSocket:
        """Connect to a `KeyedListener`. `timeout` stays in force on `link`."""
        link = socket.create_connection((address[0], address[1]), timeout)
        try:
            return cls(link, key, is_server=False)
        except BaseException:
            link.close()
            raise

    def send(self, message: bytes) -> None:
        mac = _mac(self._send_key, self._sent.to_bytes(8, "big"), message)
        self._sent += 1
        self.link.sendall(b"".join([_LENGTH.pack(len(message)), message, mac]))

    def receive(self) -> bytes:
        """Return the next message. Raises EOFError once the peer has closed the connection."""
        [length] = _LENGTH.unpack(read_exactly(self.link.recv, _LENGTH.size))
        if length > MAX_FRAME_BYTES:
            raise WrongKeyError("a message is too long")
        message = read_exactly(self.link.recv, length)
        self._expect(_mac(self._receive_key, self._received.to_bytes(8, "big"), message))
        self._received += 1
        return message

    def sendall(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            self.send(data[start : start + _PIECE_BYTES])

    def recv(self, limit: int) -> bytes:
        with contextlib.suppress(EOFError):
            self._unread = self._unread or memoryview(self.receive())
        data, self._unread = self._unread[:limit], self._unread[limit:]
        return bytes(data)

    def shutdown(self, how: int) -> None:
        self.link.shutdown(how)

    def close(self) -> None:
        """Close the connection, and wake any thread that waits on it."""
        _close(self.link)

    def _start_handshake(self, key: bytes) -> bytes:
        ours = os.urandom(_NONCE_BYTES)
        self.link.sendall(ours + _mac(key, b"hello", ours))
        try:
            theirs = read_exactly(self.link.recv, _NONCE_BYTES)
            self._expect(_mac(key, b"server", ours, theirs))
        except EOFError:
            raise WrongKeyError("the key was not accepted") from None
        self.link.sendall(_mac(key, b"client", ours, theirs))
        return _mac(key, b"session", ours, theirs)

    def _accept_handshake(self, key: bytes) -> bytes:
        theirs, ours = read_exactly(self.link.recv, _NONCE_BYTES), os.urandom(_NONCE_BYTES)
        self._expect(_mac(key, b"hello", theirs))
        self.link.sendall(ours + _mac(key, b"server", theirs, ours))
        self._expect(_mac(key, b"client", theirs, ours))  # the first message may be a replay
        return _mac(key, b"session", theirs, ours)

    def _expect(self, mac: bytes) -> None:
        if not hmac.compare_digest(read_exactly(self.link.recv, _MAC_BYTES), mac):
            raise WrongKeyError("the peer does not have the key")


class KeyedListener:
    """Calls `serve` in a new thread for each peer that has the key, and then disconnects it."""

    def __init__(
        self, listener: socket.socket, key: str, serve: Callable[[KeyedSocket], None]
    ) -> None:
        self.address, self.port = listener.getsockname()[:2]
        self._listener, self._key, self._serve = listener, key, serve
        # A close must deliver what was sent before it.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))
        self._unproved: dict[socket.socket, None] = {}  # an ordered set
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Stop listening. Peers that are connected stay connected."""
        self._is_closed = True
        _close(self._listener)

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                link = self._listener.accept()[0]
            except OSError:  # such as too many open files
                threading.Event().wait(0.05)
                continue
            with self._lock:
                # The oldest goes, so that idle strangers cannot keep a holder of the key out.
                if len(self._unproved) >= _MAX_HANDSHAKES:
                    del self._unproved[oldest := next(iter(self._unproved))]
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                self._unproved[link] = None
            threading.Thread(target=self._admit, args=(link,), daemon=True).start()

    def _admit(self, link: socket.socket) -> None:
        with link, contextlib.suppress(EOFError, OSError):
            try:
                link.settimeout(_HANDSHAKE_SECONDS)
                connection = KeyedSocket(link, self._key, is_server=True)
            finally:
                with self._lock:
                    self._unproved.pop(link, None)
            link.settimeout(None)
            self._serve(connection)


def _mac(key: bytes, *parts: bytes) -> bytes:
    mac = hmac.new(key, digestmod="sha256")
    for part in parts:
        mac.update(part)
    return mac.digest()


def _close(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
    link.close()
