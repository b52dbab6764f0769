"""The all-reduce strategy, which is built on torch's DDP, or on FSDP2 under sharding."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dlctl import torch_compat
from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import all_reduce_sparse, any_rank, broadcast_tensors
from dlctl.model.engine import Batch, TrainingEngine
from dlctl.model.step_stats import BatchLoss, StepStats, sum_losses, values_to_read
from dlctl.model.tensors import FlatCopy, ModelTensors
from dlctl.training.sharding.engine import ShardedEngine
from dlctl.training.strategies.base import StepOutcome, Strategy, sync_initial_weights
from dlctl.training.strategies.flat_all_reduce import (
    BUCKET_MEBIBYTES,
    all_reduce_gradients,
    fits_one_buffer,
)
from dlctl.training.worker_state import WorkerState

# A step's sums begin with its examples, weight and weighted loss, whether the loss is a sum, and
# whether a worker wants a sync point. Each worker's time in the previous all-reduce follows.
_FIXED_SUMS = 5


class AllReduceStrategy(Strategy):
    """Data parallelism: each step's gradient is that of all workers' batches taken as one batch.

    Every replica has the full state after every step, so no finished step is lost while one whole
    replica survives. Without sharding, each worker is a replica.

    DDP keeps the model's parameters, so it is built at the first step and not in `wrap_model`.
    """

    def setup(self, worker: WorkerState) -> None:
        super().setup(worker)
        self._engine, self._tensors = worker.engine, ModelTensors(worker.engine.model)
        self._has_step_hooks = worker.hooks.has("pre_update", "post_update")
        self._ddp: DistributedDataParallel | None = None
        is_plain = self.runtime.device.type == "cpu" and not _sparse_weights(worker.engine.model)
        self._may_skip_ddp = is_plain and self.settings.compression == "none"
        self._ddp_strides: list[tuple[int, ...] | None] = []
        self._is_reentrant: bool | None = None
        """Whether the model uses reentrant checkpointing. It is None until a backward pass."""
        self._last_all_reduce_seconds = 0.0
        self._backward_done: torch.cuda.Event | None = None
        sync_initial_weights(worker, self._tensors)

    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        worker = self.worker
        microbatches = batches.with_padding if batches else worker.loader.padding_step()
        if isinstance(self._engine, ShardedEngine):
            wants_sync_point = worker.wants_sync_point(worker.progress.step)
            local, total, self._sync_point_requested = self._engine.step_together(
                microbatches, wants_sync_point
            )
        elif self.runtime.world_size == 1:
            local = total = self._engine.forward_backward(microbatches)
            self._sync_point_requested = worker.wants_sync_point(worker.progress.step)
        else:
            local, total = self._forward_backward_together(microbatches)
        # Streams may differ in length, so the epoch ends at the first step that no worker can fill.
        if not total.examples:
            self._engine.model.zero_grad()
            self._is_out_of_data = True
            return None
        return StepOutcome(local, total)

    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        worker, progress = self.worker, self.worker.progress
        assert outcome.total is not None
        progress.advance(outcome.total)
        if batches:
            progress.position = batches.end
        else:  # This worker's data has ended, but that of other workers has not.
            progress.position += worker.loader.layout.step_size
        if self._has_step_hooks:
            worker.saver.require_confirmation()
        return progress.step

    def after_step(self) -> None:
        worker = self.worker
        if self._is_out_of_data:
            return
        if self.runtime.config.hooks:
            self._sync_point_requested |= any_rank(worker.hook_context.stop_wanted)[0]
        worker.saver.confirm()  # That collective shows that all workers finished their hooks.

    def on_commit(self) -> None:
        self._buffers = FlatCopy(self._tensors.buffers())  # The next forward pass changes them.

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._buffers.tensors()

    def _forward_backward_together(self, batches: Sequence[Batch]) -> tuple[StepStats, StepStats]:
        """Leave all workers' gradient in the parameters. Return the local and the total sums."""
        timeline = self.worker.timeline
        trainable = [each for each in self._tensors.parameters.values() if each.requires_grad]
        if self._may_skip_ddp and self._ddp is None and fits_one_buffer(trainable):
            local, sums = self._with_one_buffer(batches, trainable)
        else:
            local, sums = self._with_ddp(batches)
        # The last worker to reach the previous all-reduce did not wait in it. Any time beyond that
        # worker's was spent waiting.
        timeline.count_as_waiting(self._last_all_reduce_seconds - min(sums[_FIXED_SUMS:]))
        self._last_all_reduce_seconds = timeline.enter("compute")

        examples, weight, weighted_loss, summed, sync_point_requests = sums[:_FIXED_SUMS]
        self._sync_point_requested = bool(sync_point_requests)
        total = StepStats(round(examples), weight, weighted_loss, bool(summed))
        self._engine.normalize_gradients(total, averaged_over=self.runtime.world_size)
        return local, total

    def _with_one_buffer(
        self, batches: Sequence[Batch], trainable: Sequence[nn.Parameter]
    ) -> tuple[StepStats, list[float]]:
        engine = self._engine
        losses: list[BatchLoss] = []
        for batch in batches:
            with engine.microbatch(batch):
                if (objective := engine.forward_loss(batch, losses)) is not None:
                    objective.backward()
                del objective
        local_sums = self._local_sums(losses)
        self.worker.timeline.enter("communication")
        sums = all_reduce_gradients(trainable, local_sums)
        broadcast_tensors(0, self._tensors.buffers().values())
        return sum_losses(losses, engine.read(values_to_read(losses))), sums

    def _with_ddp(self, batches: Sequence[Batch]) -> tuple[StepStats, list[float]]:
        engine, timeline, workers = self._engine, self.worker.timeline, self.runtime.world_size
        ddp = self._current_ddp()
        losses: list[BatchLoss] = []
        ddp.module.begin_step()
        # DDP can overlap its all-reduce with the last backward pass, but only if it can see which
        # parameters that pass uses. Otherwise an extra pass without a batch starts the all-reduce.
        last = batches[-1] if batches and self._is_reentrant is False else None
        for batch in batches[:-1] if last else batches:
            with ddp.no_sync(), engine.microbatch(batch):
                self._backward_without_sync(ddp(batch, losses, None))
        with engine.microbatch(last):
            objective = ddp(last, losses, self._local_sums)
            objective.register_hook(self._time_end_of_backward)
            objective.backward()
            del objective
        # All workers take rank 0's buffers now, so that any one of them can save this step.
        broadcast_tensors(0, self._tensors.buffers().values())
        all_reduce_done = self.runtime.streams.record_event()

        # This read waits for the device, so no work that may still be stuck gets committed.
        count = _FIXED_SUMS + workers
        numbers = engine.read([ddp.module.take_mean_of_sums(), *values_to_read(losses)])
        sums = [mean * workers for mean in numbers[:count]]
        local = sum_losses(losses, numbers[count:])

        if self._backward_done and all_reduce_done:
            timeline.trim_communication(self._backward_done.elapsed_time(all_reduce_done) / 1000)
        return local, sums

    def _backward_without_sync(self, objective: Tensor) -> None:
        """Run a backward pass. The first one shows whether the model uses reentrant checkpointing.

        Parameters that get a gradient that way are not in the loss's graph, where DDP looks.
        """
        in_graph = _graph_leaves(objective) if self._is_reentrant is None else None
        objective.backward()
        if in_graph is not None:
            reached = {p for p in self._tensors.parameters.values() if p.grad is not None}
            self._is_reentrant = not reached <= in_graph if reached else None

    def _local_sums(self, losses: Sequence[BatchLoss]) -> Tensor:
        """Return what this worker adds to the step's sums, without reading from the device."""
        runtime = self.runtime
        seconds = [0.0] * runtime.world_size
        seconds[runtime.rank] = self._last_all_reduce_seconds
        request = self.worker.wants_sync_point(self.worker.progress.step)
        examples, summed = sum(b.examples for b in losses), any(b.summed for b in losses)
        sums = torch.tensor([examples, 0, 0, summed, request, *seconds], dtype=torch.float32)
        if runtime.device.type == "cuda":
            sums = sums.pin_memory().to(runtime.device, non_blocking=True)
        for batch in losses:
            sums[1].add_(batch.weight)
            sums[2].add_(batch.weighted_loss())
        return sums

    def _time_end_of_backward(self, _gradient: Tensor) -> None:
        def record() -> None:
            self._backward_done = self.runtime.streams.record_event()
            self.worker.timeline.enter("communication")

        # This callback is queued first, so it runs after the last gradient and before DDP waits
        # for its buckets.
        torch_compat.after_backward(record)

    def _current_ddp(self) -> DistributedDataParallel:
        """Return the DDP wrapper, and rebuild it first if the parameters have changed.

        DDP fixes the set of trainable parameters and their strides when it is built. A hook may
        unfreeze a parameter, or change its memory layout, which would scramble its gradient.
        """
        parameters = self._tensors.parameters.values()
        strides = [each.stride() if each.requires_grad else None for each in parameters]
        if self._ddp is None or strides != self._ddp_strides:
            if self._ddp is not None:
                self._ddp = None
                gc.collect()  # The old wrapper's autograd hooks stay until it is collected.
            self._ddp_strides, self._is_reentrant = strides, None
            module = _LossModule(self._engine, self.runtime.world_size)
            self._ddp = torch_compat.ddp_without_broadcasts(
                module,
                find_unused_parameters=True,
                bucket_cap_mb=BUCKET_MEBIBYTES,
            )
            if self.settings.compression == "bf16":
                self._ddp.register_comm_hook(module.sums, _average_bucket_in_bf16)
            elif module.sparse_weights:
                self._ddp.register_comm_hook(None, _average_bucket)
        return self._ddp


class _LossModule(nn.Module):
    """The module that DDP wraps, so that the step function still gets the user's own model.

    The step's sums travel as the gradient of one extra parameter. That saves a round trip, and
    gives a worker that has no batch something to call backward on.
    """

    def __init__(self, engine: TrainingEngine, workers: int) -> None:
        super().__init__()
        zeros = torch.zeros(_FIXED_SUMS + workers, dtype=torch.float32, device=engine.device)
        self.sums = nn.Parameter(zeros)
        self.never_used = nn.Parameter(zeros[0].clone())
        self.model = engine.model
        self._engine = engine
        self.sparse_weights = _sparse_weights(engine.model)

    def begin_step(self) -> None:
        """Give `never_used` a gradient, as if from an earlier batch of the step.

        DDP prints a warning if a forward pass uses every parameter. It also makes a blocking copy
        from the GPU if any parameter got no gradient. An unused parameter that has a gradient
        avoids both.
        """
        self.never_used.backward()

    def forward(
        self,
        batch: Batch | None,
        losses: list[BatchLoss],
        local_sums: Callable[[Sequence[BatchLoss]], Tensor] | None,
    ) -> Tensor:
        loss = self._engine.forward_loss(batch, losses) if batch else None
        objective = self.sums.dot(local_sums(losses) if local_sums else self.sums.detach())
        for weight in self.sparse_weights:  # DDP needs a sparse gradient from every worker.
            no_rows = torch.empty(0, dtype=torch.int64, device=weight.device)
            objective = objective + nn.functional.embedding(no_rows, weight, sparse=True).sum()
        return objective if loss is None else objective + loss

    def take_mean_of_sums(self) -> Tensor:
        means, self.sums.grad, self.never_used.grad = self.sums.grad, None, None
        assert means is not None
        return means


def _sparse_weights(model: nn.Module) -> list[Tensor]:
    layers = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return [layer.weight for layer in layers if layer.sparse]


def _graph_leaves(tensor: Tensor) -> set[Tensor]:
    """Return the tensors that get a gradient from this one, according to its autograd graph."""
    seen: set[Any] = {None, tensor.grad_fn}
    to_visit: list[Any] = [tensor.grad_fn]
    while to_visit:
        found = {node for node, _ in to_visit.pop().next_functions} - seen
        seen |= found
        to_visit += found
    return {node.variable for node in seen if hasattr(node, "variable")}


# The two communication hooks lack some annotations, because DDP rejects a hook whose annotations
# are strings, as this file's are.


def _average_bucket(_state: None, bucket):  # type: ignore[no-untyped-def]
    """Average a bucket of gradients as DDP does, but sparse ones in a way that NCCL supports."""
    means = bucket.buffer().div_(dist.get_world_size())
    if not means.is_sparse:
        return _start_all_reduce(means).then(lambda done: done.value()[0])
    future: torch.futures.Future[Tensor]
    future = torch.futures.Future(devices=[means.device] if means.is_cuda else None)
    future.set_result(all_reduce_sparse(means))
    return future


def _average_bucket_in_bf16(sums: Tensor, bucket):  # type: ignore[no-untyped-def]
    """Average a bucket in bf16, except for the step's sums. torch's own hook refuses CPUs."""
    if bucket.buffer().is_sparse:
        return _average_bucket(None, bucket)
    means = bucket.buffer().div_(dist.get_world_size())
    pairs = zip(bucket.parameters(), bucket.gradients(), strict=True)
    exact = [(view, view.clone()) for parameter, view in pairs if parameter is sums]
    exact_futures = [_start_all_reduce(copy) for _, copy in exact]

    def copy_back(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        means.copy_(done.value()[0])
        for (view, _), future in zip(exact, exact_futures, strict=True):
            view.copy_(future.wait()[0])
        return means

    return _start_all_reduce(means.bfloat16()).then(copy_back)


def _start_all_reduce(tensor: Tensor) -> torch.futures.Future[list[Tensor]]:
    return dist.all_reduce(tensor, async_op=True).get_future()
