"""These classes hold the sizes that a trace finds for one worker, whatever its cluster."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlctl.spec.run.strategy import TrainableSizes


@dataclass(frozen=True)
class EvaluationFootprint:
    """The memory that a worker holds while it evaluates the model on data.eval."""

    batch_size: int
    peak_bytes: int
    """The peak of all tensors, including the weights and the optimizer's state."""
    state_bytes: int
    """The optimizer's part of the peak, which an evaluator task does not hold."""
    allocator_bytes: int
    waiting_batch_bytes: int
    output_bytes: int
    """The outputs and targets of all examples, which are kept in RAM for metrics."""
    joined_output_bytes: int
    """The memory needed to concatenate the outputs, with padding and with half precision widened.
    """
    during_epoch: bool
    """Whether evaluation runs in mid-epoch, when prefetched training batches are also in RAM."""


@dataclass(frozen=True)
class WorkerFootprint:
    """The memory that one worker holds, before its strategy and its role add to it."""

    device: str
    training: bool
    peak_bytes: int
    allocator_bytes: int
    """The allocator's unavoidable overhead beyond the peak, plus what the first step adds."""
    reclaimable_bytes: int
    """The further memory that CUDA's allocator caches, and frees when the GPU is full."""
    untouched_bytes: int
    """The part of the peak that is never written, and so takes no RAM."""
    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int
    """The optimizer's state, whether this worker or the ps tasks hold it."""
    tensor_bytes: tuple[int, ...]
    """The size of each parameter if ps tasks divide the parameters, and otherwise empty."""
    waiting_batch_bytes: int
    offloaded_bytes: int
    interpreter_bytes: int
    building_bytes: int = 0
    """The peak while the model's factory runs, as when it loads or converts weights."""
    saving_bytes: int = 0
    """The largest temporary on the device while weights are written, one tensor at a time."""
    largest_tensor_bytes: int = 0
    trainable: TrainableSizes = field(default_factory=TrainableSizes)
    evaluation: EvaluationFootprint | None = None
    shards: int | None = None
    """Under sharding, the workers that share the model. The sizes above are then of one shard."""
    is_script: bool = False
    """A script's trace includes its own DDP or FSDP2, and dlctl adds nothing to its memory."""
    first_step_bytes: int = 0
    """A script's peak up to its first update, which may include an evaluation."""
