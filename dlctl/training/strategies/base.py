"""What the loop asks of a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from dlctl.distributed.collectives import all_gather_json, broadcast_tensors
from dlctl.errors import TrainingError
from dlctl.model.tensors import ModelTensors
from dlctl.training.runtime.task import TaskRuntime


class Strategy(ABC):
    """Making one, `train`, `note_pause` and `finish` are collectives over the workers."""

    has_own_optimizer = False
    """Each worker steps by itself between commits."""

    @abstractmethod
    def train(self, until: float) -> bool:
        """Train up to that step, or less if the epoch is through or a worker wants a pause.

        All workers then hold the same model and progress. Returns whether the epoch is through.
        """

    def note_commit(self) -> None:
        """The model as it stands is the one to save."""

    def committed_tensors(self) -> Mapping[str, Tensor]:
        """The committed values of those tensors that change between commits."""
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take up what `state` gave, or nothing."""

    def note_pause(self, course: Callable[[], dict[str, Any]], save: bool) -> None:
        """For other tasks that have a part in checkpoints."""

    def finish(self) -> None:
        """There will be no more training."""


def start_alike(post: TaskRuntime, tensors: ModelTensors) -> None:
    """A collective. A new run's workers all take the first one's weights."""
    own = tensors.all()
    first, *others = all_gather_json(
        [f"{name} {list(t.shape)} {t.dtype}" for name, t in own.items()]
    )
    for member, other in zip(post.colleagues[1:], others, strict=True):
        if odd := sorted(set(first) ^ set(other)):
            raise TrainingError(
                f"the model of {member} differs from that of {post.colleagues[0]}: {odd[0]}",
                "build the same model on every host, with the same versions of its libraries",
            )
    if not post.origin:
        broadcast_tensors(0, own.values())
