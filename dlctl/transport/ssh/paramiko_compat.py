"""paramiko's transport, kept from sending data on a channel that it has closed.

paramiko checks that a channel is open, and then sends with no lock, so a close can come between.
OpenSSH ends the whole connection for that, and on a jump host, every tunnel with it.
"""

from __future__ import annotations

from typing import Any

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE, MSG_CHANNEL_DATA


class OrderlyTransport(paramiko.Transport):
    def __init__(self, route: Any) -> None:
        super().__init__(route)
        self._closed_numbers: set[int] = set()

    def open_channel(self, *arguments: Any, **named: Any) -> paramiko.Channel:
        channel = super().open_channel(*arguments, **named)
        self._closed_numbers.discard(channel.remote_chanid)  # the server uses them again
        return channel

    def _send_message(self, message: paramiko.Message) -> None:
        """paramiko calls this for one channel message at a time."""
        head = message.asbytes()[:5]
        kind, number = head[0], int.from_bytes(head[1:], "big")
        if kind == MSG_CHANNEL_CLOSE:
            self._closed_numbers.add(number)
        if kind != MSG_CHANNEL_DATA or number not in self._closed_numbers:
            super()._send_message(message)  # type: ignore[misc]
