"""Works around a race in paramiko, which can send data on a channel after closing the channel.

paramiko checks that a channel is open, and then sends without a lock, so a close can come between.
OpenSSH responds by ending the connection. On a jump host, that ends every tunnel.
"""

from __future__ import annotations

from typing import Any

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE, MSG_CHANNEL_DATA


class CloseSafeTransport(paramiko.Transport):
    """A paramiko transport that drops any data for a channel that it has already closed."""

    def __init__(self, sock: Any) -> None:
        super().__init__(sock)
        self._closed_channel_ids: set[int] = set()

    def open_channel(self, *args: Any, **kwargs: Any) -> paramiko.Channel:
        channel = super().open_channel(*args, **kwargs)
        self._closed_channel_ids.discard(channel.remote_chanid)  # the server reuses channel ids
        return channel

    def _send_message(self, message: paramiko.Message) -> None:
        """Filter outgoing messages. paramiko calls this for one channel message at a time."""
        head = message.asbytes()[:5]
        kind, channel_id = head[0], int.from_bytes(head[1:], "big")
        if kind == MSG_CHANNEL_CLOSE:
            self._closed_channel_ids.add(channel_id)
        if kind != MSG_CHANNEL_DATA or channel_id not in self._closed_channel_ids:
            super()._send_message(message)  # type: ignore[misc]
