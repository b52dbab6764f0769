"""Messages of any length between two tasks, on torch.distributed's send and recv."""

from __future__ import annotations

from typing import Any

import torch

from dlctl.errors import LostPeerError
from dlctl.spec.cluster.address import TaskName


class P2PChannel:
    """A message is a flat uint8 tensor. One thread may send while another receives.

    Each line is a gloo group of its own, so a peer that is slow or gone holds up no other.
    """

    def __init__(self, group: Any, peer: TaskName) -> None:
        self.peer = peer
        self._group = group
        self._other = 1 - group.rank()
        # The store that they met at may stop only when both are through.
        self._group.barrier().wait()

    def send(self, message: torch.Tensor) -> None:
        parts = [torch.tensor([len(message)]), *([message] if len(message) else [])]
        try:
            for sending in [self._group.send([part], self._other, 0) for part in parts]:
                sending.wait()
        except RuntimeError as error:
            raise self._lost(error) from None

    def receive(self) -> torch.Tensor:
        length = torch.empty(1, dtype=torch.int64)
        try:
            self._group.recv([length], self._other, 0).wait()
            message = torch.empty(int(length), dtype=torch.uint8)
            if len(message):
                self._group.recv([message], self._other, 0).wait()
        except RuntimeError as error:
            raise self._lost(error) from None
        return message

    def _lost(self, error: RuntimeError) -> LostPeerError:
        how = "stopped answering" if "Timed out" in str(error) else "has gone"
        hint = "check that it is running, and the network between them"
        return LostPeerError(f"{self.peer} {how}", hint)
