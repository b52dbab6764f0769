"""All-reduce on DDP: each step's gradient is that of all workers' batches taken as one."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dlctl import torch_compat
from dlctl.distributed.collectives import all_reduce_sparse, broadcast_tensors
from dlctl.model.engine import Batch, TrainingEngine
from dlctl.model.step_stats import BatchLoss, StepStats, sum_losses, values_to_read
from dlctl.model.tensors import FlatCopy, ModelTensors
from dlctl.training.strategies.base import Strategy, start_alike
from dlctl.training.worker_state import Trainee

_TALLIES = 5


class AllReduce(Strategy):
    def __init__(self, trainee: Trainee) -> None:
        self._trainee, self._learner, self._post = trainee, trainee.learner, trainee.post
        self._tensors = ModelTensors(trainee.learner.model)
        self._layouts: list[tuple[int, ...] | None] = []
        self._ddp: DistributedDataParallel | None = None
        self._is_reentrant: bool | None = None
        self._last_exchange = 0.0
        self._computed: torch.cuda.Event | None = None
        self._pause_wanted = False
        start_alike(self._post, self._tensors)

    def train(self, until: float) -> bool:
        trainee, progress = self._trainee, self._trainee.progress
        while not trainee.epoch_is_through:
            if progress.step >= until:
                return False
            # Streams may differ in length: the epoch ends at the first step that no one can fill.
            work = trainee.next_work()
            total, own = self._gradients(work.with_padding if work else trainee.feed.padding_step())
            if not total.examples:
                self._learner.model.zero_grad()
                break
            with self._post.rescue.updating():
                trainee.update(total, own)
                progress.advance(total)
                progress.position = work.end if work else self._position_after_idle_step()
                trainee.stepped(progress.step, own)
                if trainee.hooks.has("pre_update", "post_update"):
                    self._post.rescue.require_confirmation()
            if trainee.hooks.stop_wanted() or self._pause_wanted:
                return trainee.epoch_is_through
        return True

    def note_commit(self) -> None:
        self._buffers = FlatCopy(self._tensors.buffers())  # the next forward pass changes them

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._buffers.tensors()

    def _position_after_idle_step(self) -> int:
        return self._trainee.progress.position + self._trainee.feed.layout.step_size

    def _gradients(self, batches: Sequence[Batch]) -> tuple[StepStats, StepStats]:
        """Leave the step's gradient in the parameters. Returns the total tally, and the own."""
        if self._post.size == 1:
            tally = self._learner.forward_backward(batches)
            self._pause_wanted = self._trainee.wants_pause(self._trainee.progress.step)
            return tally, tally
        ddp, timeline, streams = self._wrapped(), self._trainee.timeline, self._post.streams
        losses: list[BatchLoss] = []
        ddp.module.begin_step()
        # DDP can exchange during the last backward pass, if it can see which parameters that uses.
        last = batches[-1] if batches and self._is_reentrant is False else None
        for batch in batches[:-1] if last else batches:
            with ddp.no_sync(), self._learner.microbatch(batch):
                self._backward(ddp(batch, losses, None))
        with self._learner.microbatch(last):
            objective = ddp(last, losses, self._own_sums)
            objective.register_hook(self._note_when_computed)
            objective.backward()
            del objective
        # Each worker has them as they are after this step, so any one can carry the run on.
        broadcast_tensors(0, self._tensors.buffers().values())
        exchanged = streams.record_event()

        # This waits for the device, so nothing is committed that may still be stuck.
        count = _TALLIES + self._post.size
        numbers = self._learner.read([ddp.module.take_mean_of_sums(), *values_to_read(losses)])
        sums = [mean * self._post.size for mean in numbers[:count]]
        own = sum_losses(losses, numbers[count:])
        if self._computed and exchanged:
            timeline.communicated_only(self._computed.elapsed_time(exchanged) / 1000)

        # The worker that came last to the exchange before did not wait in it.
        timeline.waited(self._last_exchange - min(sums[_TALLIES:]))
        self._last_exchange = timeline.enter("compute")
        examples, weight, weighted_loss, summed, pause = sums[:_TALLIES]
        self._pause_wanted = bool(pause)
        total = StepStats(round(examples), weight, weighted_loss, bool(summed))
        self._learner.normalize_gradients(total, averaged_over=self._post.size)
        return total, own

    def _backward(self, objective: Tensor) -> None:
        """Run a backward pass. The first one shows whether the model uses reentrant checkpointing.

        Parameters that get a gradient that way are not in the loss's graph, where DDP looks.
        """
        in_graph = _leaves_of(objective) if self._is_reentrant is None else None
        objective.backward()
        if in_graph is not None:
            reached = {p for p in self._tensors.parameters.values() if p.grad is not None}
            self._is_reentrant = not reached <= in_graph if reached else None

    def _own_sums(self, losses: Sequence[BatchLoss]) -> Tensor:
        """Return what this worker adds to the step's sums, without reading from the device."""
        exchanges = [0.0] * self._post.size
        exchanges[self._post.rank] = self._last_exchange
        pause = self._trainee.wants_pause(self._trainee.progress.step)
        examples, summed = sum(b.examples for b in losses), any(b.summed for b in losses)
        sums = torch.tensor([examples, 0, 0, summed, pause, *exchanges], dtype=torch.float32)
        if self._post.device.type == "cuda":
            sums = sums.pin_memory().to(self._post.device, non_blocking=True)
        for batch in losses:
            sums[1].add_(batch.weight)
            sums[2].add_(batch.weighted_loss())
        return sums

    def _note_when_computed(self, _gradient: Tensor) -> None:
        def note() -> None:
            self._computed = self._post.streams.record_event()
            self._trainee.timeline.enter("communication")

        # Queued first, it runs after the last gradient and before DDP waits for its buckets.
        torch_compat.after_backward(note)

    def _wrapped(self) -> DistributedDataParallel:
        # DDP keeps to the parameters that were trainable when it was built, as they were laid
        # out then. A hook may thaw more, or lay one out anew, which would scramble its gradient.
        parameters = self._tensors.parameters.values()
        layouts = [each.stride() if each.requires_grad else None for each in parameters]
        if self._ddp is None or layouts != self._layouts:
            if self._ddp is not None:
                self._ddp = None
                gc.collect()  # its autograd hooks go only when it does
            self._layouts, self._is_reentrant = layouts, None
            objective = _Objective(self._learner, self._post.size)
            self._ddp = torch_compat.ddp_without_broadcasts(
                objective,
                find_unused_parameters=True,
                bucket_cap_mb=25,
            )
            if self._post.config.strategy.compression == "bf16":
                self._ddp.register_comm_hook(objective.sums, _reduce_in_bf16)
            elif objective.sparse_weights:
                self._ddp.register_comm_hook(None, _reduce)
        return self._ddp


class _Objective(nn.Module):
    """What DDP wraps, so that the step function sees the user's own model.

    The step's sums travel as the gradient of one more parameter. That saves a round trip, and
    gives a worker that has no batch something to call backward on.
    """

    def __init__(self, learner: TrainingEngine, workers: int) -> None:
        super().__init__()
        zeros = torch.zeros(_TALLIES + workers, dtype=torch.float32, device=learner.device)
        self.sums = nn.Parameter(zeros)
        self.never_used = nn.Parameter(zeros[0].clone())
        self.model = learner.model
        self._learner = learner
        self.sparse_weights = [
            layer.weight
            for layer in learner.model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        ]

    def begin_step(self) -> None:
        """Give `never_used` a gradient, as if from an earlier batch of the step.

        DDP prints a warning if a forward pass uses every parameter. It also makes a blocking copy
        from the GPU if any parameter got no gradient. This one avoids both.
        """
        self.never_used.backward()

    def forward(
        self,
        batch: Batch | None,
        losses: list[BatchLoss],
        own_sums: Callable[[Sequence[BatchLoss]], Tensor] | None,
    ) -> Tensor:
        loss = self._learner.forward_loss(batch, losses) if batch else None
        objective = self.sums.dot(own_sums(losses) if own_sums else self.sums.detach())
        for weight in self.sparse_weights:  # DDP insists on a sparse gradient from every worker
            no_rows = torch.empty(0, dtype=torch.int64, device=weight.device)
            objective = objective + nn.functional.embedding(no_rows, weight, sparse=True).sum()
        return objective if loss is None else objective + loss

    def take_mean_of_sums(self) -> Tensor:
        means, self.sums.grad, self.never_used.grad = self.sums.grad, None, None
        assert means is not None
        return means


def _leaves_of(tensor: Tensor) -> set[Tensor]:
    """Return the tensors that get a gradient from this one, as its autograd graph shows them."""
    seen: set[Any] = {None, tensor.grad_fn}
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions} - seen
        seen |= found
        waiting += found
    return {node.variable for node in seen if hasattr(node, "variable")}


def _reduce(_state: None, bucket):  # type: ignore[no-untyped-def]
    """Average a bucket of gradients as DDP does, and sparse ones in a way that NCCL takes.

    DDP rejects a hook whose annotations are text, as this file's are.
    """
    means = bucket.buffer().div_(dist.get_world_size())
    if not means.is_sparse:
        return _summed(means).then(lambda done: done.value()[0])
    future: torch.futures.Future[Tensor]
    future = torch.futures.Future(devices=[means.device] if means.is_cuda else None)
    future.set_result(all_reduce_sparse(means))
    return future


def _reduce_in_bf16(sums: Tensor, bucket):  # type: ignore[no-untyped-def]
    """Average a bucket in bf16, but for the step's sums. torch's own hook refuses CPUs."""
    if bucket.buffer().is_sparse:
        return _reduce(None, bucket)
    means = bucket.buffer().div_(dist.get_world_size())
    pairs = zip(bucket.parameters(), bucket.gradients(), strict=True)
    exact = [(view, view.clone()) for parameter, view in pairs if parameter is sums]
    exactly = [_summed(copy) for _, copy in exact]

    def put_back(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        means.copy_(done.value()[0])
        for (view, _), future in zip(exact, exactly, strict=True):
            view.copy_(future.wait()[0])
        return means

    return _summed(means.bfloat16()).then(put_back)


def _summed(tensor: Tensor) -> torch.futures.Future[list[Tensor]]:
    return dist.all_reduce(tensor, async_op=True).get_future()
