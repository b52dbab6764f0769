"""These classes hold a trace: one step's operators, and the lifetime of every block of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlctl.memory.cuda.emulation import cuda_workspace_bytes
from dlctl.memory.ops.signature import OpSignature
from dlctl.memory.ops.workspace import workspace_bound, workspace_bytes

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"
STATE_ROLES = ("parameters", "parameter_gradients", "updater_state")
HOST_ROLES = ("offloaded", "offloaded_state")
"""The roles of blocks in host RAM. The first is pinned memory, and the second is not."""


@dataclass(eq=False, slots=True)
class Block:
    """One tensor storage. It is live while operators `allocated_at` to `freed_at - 1` run."""

    size: int
    allocated_at: int
    """The index of the operator that allocated the block, or -1 if it is older than the step."""
    layer: str
    freed_at: int = 0
    last_read: int = -1
    role: str | None = None
    """The memory type if it is known in advance, or "batch", "output", "cached" or a host role."""
    serial: int = 0
    """The order of allocation, which tells apart the blocks that are older than the step."""
    is_external: bool = False
    """Whether the block was made without an operator, and so may be a memory-mapped file."""


class OutputBytes(NamedTuple):
    """The size of the outputs and targets that one batch leaves for metrics."""

    as_made: int = 0
    joined: int = 0
    """The memory needed to concatenate them with those of the other batches."""


@dataclass(slots=True)
class Operator:
    """One call of a torch operator in the step."""

    name: str
    phase: str
    layer: str
    node: int
    """The autograd node that ran the operator in the backward pass, or -1."""
    signature: OpSignature | None
    workspace: int | None = None


@dataclass(slots=True)
class SavedTensor:
    """A tensor that autograd saved, with the times when it was first needed and was released."""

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
    """The span from entry to exit, on a clock that counts the entries and exits of all modules."""
    has_graph: bool = False
    output_bytes: int = 0


@dataclass(eq=False)
class Trace:
    """The record of one step. Time is counted in operators."""

    batch_size: int
    operators: list[Operator]
    blocks: list[Block]
    calls: list[ModuleCall]
    saves: list[SavedTensor] = field(default_factory=list)
    first_step_extra: int = 0
    """How much more the first step holds, because recomputed layers copy their inputs in it."""
    outputs: OutputBytes = field(default_factory=OutputBytes)

    @cached_property
    def device_blocks(self) -> list[Block]:
        return [block for block in self.blocks if block.role not in HOST_ROLES]

    @cached_property
    def live_bytes(self) -> NDArray[np.int64]:
        """The bytes on the device while each operator runs, without the operator's workspace."""
        return self.curve(self.device_blocks)

    def curve(self, blocks: Iterable[Block]) -> NDArray[np.int64]:
        """Return the bytes of these blocks that are live while each operator runs."""
        lifetimes = [(max(block.allocated_at, 0), block.freed_at, block.size) for block in blocks]
        allocated_at, freed_at, size = np.array(lifetimes, dtype=np.int64).reshape(-1, 3).T
        changes = np.zeros(len(self.operators) + 1, dtype=np.int64)
        np.add.at(changes, allocated_at, size)
        np.add.at(changes, freed_at, -size)
        return changes.cumsum()[:-1]

    def workspace(self, index: int) -> int:
        """Return the memory that an operator's kernel allocates and frees inside itself."""
        operator = self.operators[index]
        if operator.workspace is None:
            operator.workspace = workspace_bytes(operator.signature) if operator.signature else 0
        return operator.workspace

    def use_cuda_workspaces(self) -> None:
        """Give each operator the workspace of its CUDA kernel, in place of its CPU kernel's."""
        for operator in self.operators:
            signature = operator.signature
            operator.workspace = cuda_workspace_bytes(signature) if signature else 0

    @cached_property
    def peak_at(self) -> int:
        """The peak's operator. Measuring a workspace is slow, so only candidates are measured."""
        live = self.live_bytes.tolist()
        best_at, best = 0, -1
        for index in np.argsort(-self.live_bytes, kind="stable").tolist():
            operator = self.operators[index]
            bound = operator.workspace
            if bound is None:
                bound = workspace_bound(operator.signature) if operator.signature else 0
            if live[index] + bound > best and live[index] + self.workspace(index) > best:
                best_at, best = index, live[index] + self.workspace(index)
        return best_at

    @property
    def peak_bytes(self) -> int:
        return int(self.live_bytes[self.peak_at]) + self.workspace(self.peak_at)

    def resident_peak_bytes(self) -> int:
        """Return the peak of all blocks, without those that may be memory-mapped files."""
        resident = (block for block in self.blocks if block.role or not block.is_external)
        return int(self.curve(resident).max(initial=0))

    def bytes_of(self, role: str) -> int:
        """Return the most bytes that blocks with this role hold at one time."""
        return int(self.curve(block for block in self.blocks if block.role == role).max())

    def kept_by_layer(self) -> Counter[str]:
        """Return what each layer's forward pass leaves on the device for the backward pass."""
        phases = [operator.phase for operator in self.operators]
        kept: Counter[str] = Counter()
        if BACKWARD in phases:
            backward_start = phases.index(BACKWARD)
            for block in self.device_blocks:
                if (
                    0 <= block.allocated_at < backward_start < block.freed_at
                    and phases[block.allocated_at] == FORWARD
                ):
                    kept[block.layer] += block.size
        return kept
