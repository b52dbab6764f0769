"""Plain sockets, for an event loop, which can wait on nothing else."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from dlctl.transport.stream import Stream

_CHUNK_BYTES = 1 << 18


def connect_unix(folder: str, name: str) -> socket.socket:
    """A Unix socket's path may have only about 100 bytes, so the folder goes by a descriptor."""
    descriptor, connection = os.open(folder, os.O_RDONLY), socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"/proc/self/fd/{descriptor}/{name}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(descriptor)
    return connection


def as_socket(stream: Stream) -> socket.socket:
    """The end of either is the end of both."""
    ours, theirs = socket.socketpair()

    def carry(receive: Callable[[int], bytes], send: Callable[[bytes], None]) -> None:
        with contextlib.suppress(OSError):
            while data := receive(_CHUNK_BYTES):
                send(data)
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        stream.close()

    def both_ways() -> None:
        inwards = threading.Thread(target=carry, args=(stream.receive, ours.sendall), daemon=True)
        inwards.start()
        with ours:
            carry(ours.recv, stream.send)
            inwards.join()

    threading.Thread(target=both_ways, daemon=True).start()
    return theirs
