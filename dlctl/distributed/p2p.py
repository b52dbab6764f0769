"""This module sends messages of any length between two tasks, with gloo's send and recv."""

from __future__ import annotations

from typing import Any

import torch

from dlctl.errors import LostPeerError
from dlctl.spec.cluster.address import TaskName


class P2PChannel:
    """This is a two-way channel between two tasks, whose messages are flat uint8 tensors.

    One thread may send while another receives. Each channel is a separate gloo group, so a peer
    that is slow or gone does not hold up other channels.
    """

    def __init__(self, group: Any, peer: TaskName) -> None:
        self.peer = peer
        self._group = group
        self._peer_rank = 1 - group.rank()
        # The rendezvous store must keep running until both tasks have connected.
        self._group.barrier().wait()

    def send(self, message: torch.Tensor) -> None:
        parts = [torch.tensor([len(message)]), *([message] if len(message) else [])]
        try:
            for sending in [self._group.send([part], self._peer_rank, 0) for part in parts]:
                sending.wait()
        except RuntimeError as error:
            raise self._lost_peer_error(error) from None

    def receive(self) -> torch.Tensor:
        length = torch.empty(1, dtype=torch.int64)
        try:
            self._group.recv([length], self._peer_rank, 0).wait()
            message = torch.empty(int(length), dtype=torch.uint8)
            if len(message):
                self._group.recv([message], self._peer_rank, 0).wait()
        except RuntimeError as error:
            raise self._lost_peer_error(error) from None
        return message

    def _lost_peer_error(self, error: RuntimeError) -> LostPeerError:
        how = "stopped answering" if "Timed out" in str(error) else "has gone"
        hint = "check that it is running, and the network between them"
        return LostPeerError(f"{self.peer} {how}", hint)
