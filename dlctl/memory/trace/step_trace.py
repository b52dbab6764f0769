"""The record of one step: its operators, and the life of every block of memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlctl.memory.ops.signature import OpSignature
from dlctl.memory.ops.workspace import workspace_bound, workspace_bytes

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"


@dataclass(eq=False, slots=True)
class Block:
    """One storage. It is held while operators `born` to `died - 1` run."""

    size: int
    born: int
    """-1 if it is older than the step."""
    layer: str
    died: int = 0
    last_read: int = -1
    role: str | None = None
    """A memory type where that is known outright, or "batch", "output" or "offloaded"."""
    serial: int = 0
    """The order of birth, which tells apart the blocks that are older than the step."""
    is_foreign: bool = False
    """No operator made it, so it may be a mapped file."""


class OutputBytes(NamedTuple):
    """This is the size of the outputs and targets that one batch leaves for metrics."""

    as_made: int = 0
    joined: int = 0
    """What joining them to the other batches' takes."""


@dataclass(slots=True)
class Operator:
    name: str
    phase: str
    layer: str
    node: int
    """The autograd node that ran it, in the backward pass."""
    kernel: OpSignature | None
    scratch: int | None = None


@dataclass(slots=True)
class SavedTensor:
    """A tensor that autograd saved, with when it was first needed and when it was let go."""

    block: Block
    at: int
    needed: int | None = None
    released: int | None = None


@dataclass(slots=True)
class ModuleCall:
    """One call of a module in the forward pass. Ranges are half open."""

    name: str
    parent: ModuleCall | None
    operators: range
    saves: range
    order: range
    """From its entry to its exit, counted in the entries and exits of all modules."""
    has_graph: bool = False
    output_bytes: int = 0


@dataclass(eq=False)
class Trace:
    batch_size: int
    operators: list[Operator]
    blocks: list[Block]
    visits: list[ModuleCall]
    saves: list[SavedTensor] = field(default_factory=list)
    first_step_extra: int = 0
    """How much more the first step holds, while recomputed layers copy their inputs."""
    outputs: OutputBytes = field(default_factory=OutputBytes)

    @cached_property
    def device_blocks(self) -> list[Block]:
        return [block for block in self.blocks if block.role != "offloaded"]

    @cached_property
    def held(self) -> NDArray[np.int64]:
        return self.curve(self.device_blocks)

    def curve(self, blocks: Iterable[Block]) -> NDArray[np.int64]:
        """The bytes of these blocks that are held while each operator runs."""
        lives = [(max(block.born, 0), block.died, block.size) for block in blocks]
        born, died, size = np.array(lives, dtype=np.int64).reshape(-1, 3).T
        changes = np.zeros(len(self.operators) + 1, dtype=np.int64)
        np.add.at(changes, born, size)
        np.add.at(changes, died, -size)
        return changes.cumsum()[:-1]

    def scratch(self, index: int) -> int:
        """What the operator's kernel allocates and frees inside itself."""
        operator = self.operators[index]
        if operator.scratch is None:
            operator.scratch = workspace_bytes(operator.kernel) if operator.kernel else 0
        return operator.scratch

    @cached_property
    def peak_at(self) -> int:
        """Scratch takes time to measure, so only operators that could be the peak are asked."""
        held = self.held.tolist()
        best_at, best = 0, -1
        for index in np.argsort(-self.held, kind="stable").tolist():
            operator = self.operators[index]
            bound = operator.scratch
            if bound is None:
                bound = workspace_bound(operator.kernel) if operator.kernel else 0
            if held[index] + bound > best and held[index] + self.scratch(index) > best:
                best_at, best = index, held[index] + self.scratch(index)
        return best_at

    @property
    def peak_bytes(self) -> int:
        return int(self.held[self.peak_at]) + self.scratch(self.peak_at)

    def bytes_of(self, role: str) -> int:
        """The most that blocks of this role hold at once."""
        return int(self.curve(block for block in self.blocks if block.role == role).max())
