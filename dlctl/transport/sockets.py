"""Makes plain sockets to replicas, because an event loop cannot wait on a `Stream`."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from dlctl.transport.stream import Stream

_CHUNK_BYTES = 1 << 18


def connect_unix(folder: str, name: str) -> socket.socket:
    """Connect to the Unix socket `name` in `folder`."""
    # A socket's path is limited to about 100 bytes, so a file descriptor stands in for the folder.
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
    """Return a socket that two threads bridge to the stream. Closing either closes both."""
    bridge_end, caller_end = socket.socketpair()

    def copy(receive: Callable[[int], bytes], send: Callable[[bytes], None]) -> None:
        with contextlib.suppress(OSError):
            while data := receive(_CHUNK_BYTES):
                send(data)
        with contextlib.suppress(OSError):
            bridge_end.shutdown(socket.SHUT_RDWR)
        stream.close()

    def copy_both_ways() -> None:
        incoming = threading.Thread(
            target=copy, args=(stream.receive, bridge_end.sendall), daemon=True
        )
        incoming.start()
        with bridge_end:
            copy(bridge_end.recv, stream.send)
            incoming.join()

    threading.Thread(target=copy_both_ways, daemon=True).start()
    return caller_end
