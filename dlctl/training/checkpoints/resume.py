"""The checkpoint that a generation goes on from."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dlctl.protocol.checkpoint_layout import TRAIN_STATE, manifest_file
from dlctl.training.checkpoints.replication import pass_around

if TYPE_CHECKING:
    from dlctl.training.runtime.task import TaskRuntime


class ResumePoint:
    """Making one brings its parts to the hosts that lack them."""

    def __init__(self, post: TaskRuntime, order: dict[str, Any]) -> None:
        self.name: str = order["name"]
        self.is_resumed: bool = order["resumed"]
        """By `--resume`, and not after a fault."""
        self._post, self._order = post, order
        pass_around(post, order["transfers"])

    @functools.cached_property
    def course(self) -> dict[str, Any]:
        return self._read(TRAIN_STATE)

    def shards(self) -> Iterator[dict[str, Any]]:
        return map(self._read, self._order["shards"])

    def own(self) -> tuple[dict[str, Any] | None, bool]:
        """A worker's own part, and whether it is truly its own and not a survivor's."""
        part = self._order["own"].get(str(self._post.name))
        return part and self._read(part), part == self._post.name.file_stem

    def _read(self, part: str) -> Any:
        vault, checkpoint = self._post.vault, self._order["parts"][part]
        with self._post.pulse.waiting():
            while not manifest_file(vault.folder, checkpoint, part).exists():
                time.sleep(0.005)  # another task of this host is receiving it
        return vault.read(checkpoint, part)
