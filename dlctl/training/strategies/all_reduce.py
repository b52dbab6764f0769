"""All-reduce on DDP: each step's gradient is that of all workers' batches taken as one."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dlctl import torch_compat
from dlctl.model.learner import Batch, Learner, Tally
from dlctl.model.tensors import ModelTensors
from dlctl.training.exchange import copy_from
from dlctl.training.strategies.base import Strategy, start_alike
from dlctl.training.trainee import Trainee

_TALLIES = 5


class AllReduce(Strategy):
    def __init__(self, trainee: Trainee) -> None:
        self._trainee, self._learner, self._post = trainee, trainee.learner, trainee.post
        self._tensors = ModelTensors(trainee.learner.model)
        self._layouts: list[tuple[int, ...] | None] = []
        self._ddp: DistributedDataParallel | None = None
        self._last_exchange = 0.0
        self._pause_wanted = False
        start_alike(self._post, self._tensors)

    def train(self, until: float) -> bool:
        trainee, progress = self._trainee, self._trainee.progress
        while not trainee.epoch_is_through:
            if progress.step >= until:
                return False
            # Streams may differ in length: the epoch ends at the first step that no one can fill.
            work = trainee.next_work()
            total, own = self._gradients(work.batches if work else [])
            if not total.examples:
                self._learner.model.zero_grad()
                break
            with self._post.rescue.changing():
                trainee.update(total, own)
                progress.advance(total)
                progress.position = work.end if work else self._position_after_idle_step()
                trainee.stepped(progress.step, own)
                trainee.hooks.call("post_update")
            if trainee.hooks.stop_wanted() or self._pause_wanted:
                return trainee.epoch_is_through
        return True

    def note_commit(self) -> None:
        self._buffers = self._tensors.buffer_copies()  # the next forward pass changes them

    def committed_tensors(self) -> Mapping[str, Tensor]:
        return self._buffers

    def _position_after_idle_step(self) -> int:
        return self._trainee.progress.position + self._trainee.feed.layout.step_size

    def _gradients(self, batches: Sequence[Batch]) -> tuple[Tally, Tally]:
        """Leave the step's gradient in the parameters. Returns the total tally, and the own."""
        if self._post.size == 1:
            tally = self._learner.accumulate(batches)
            self._pause_wanted = self._trainee.wants_pause(self._trainee.progress.step)
            return tally, tally
        ddp, own, timeline = self._wrapped(), Tally(), self._trainee.timeline
        for batch in batches[:-1]:
            with ddp.no_sync():
                ddp(batch, own, None).backward()
        objective = ddp(batches[-1] if batches else None, own, self._news)
        objective.register_hook(self._note_when_computed)
        objective.backward()
        del objective
        sums = ddp.module.take_sums()
        # Each worker has them as they are after this step, so any one can carry the run on.
        copy_from(0, self._tensors.buffers().values())
        if self._post.device.type == "cuda":  # nothing is committed that may still be stuck
            torch.cuda.current_stream().synchronize()

        # The worker that came last to the exchange before did not wait in it.
        timeline.waited(self._last_exchange - min(sums[_TALLIES:]))
        self._last_exchange = timeline.enter("compute")
        examples, weight, weighted_loss, summed, pause = sums[:_TALLIES]
        self._pause_wanted = bool(pause)
        total = Tally(round(examples), weight, weighted_loss, bool(summed))
        self._learner.normalise(total, averaged_over=self._post.size)
        return total, own

    def _news(self, own: Tally) -> list[float]:
        """What this worker adds to the step's sums."""
        exchanges = [0.0] * self._post.size
        exchanges[self._post.rank] = self._last_exchange
        pause = self._trainee.wants_pause(self._trainee.progress.step)
        return [own.examples, own.weight, own.weighted_loss, own.summed, pause, *exchanges]

    def _note_when_computed(self, _gradient: Tensor) -> None:
        # Queued first, it runs after the last gradient and before DDP waits for its buckets.
        torch_compat.after_backward(lambda: self._trainee.timeline.enter("communication"))

    def _wrapped(self) -> DistributedDataParallel:
        # DDP keeps to the parameters that were trainable when it was built, as they were laid
        # out then. A hook may thaw more, or lay one out anew, which would scramble its gradient.
        parameters = self._tensors.parameters.values()
        layouts = [each.stride() if each.requires_grad else None for each in parameters]
        if self._ddp is None or layouts != self._layouts:
            if self._ddp is not None:
                self._ddp = None
                gc.collect()  # its autograd hooks go only when it does
            self._layouts = layouts
            objective = _Objective(self._learner, self._post.size)
            self._ddp = torch_compat.ddp_without_broadcasts(
                objective,
                find_unused_parameters=True,
                bucket_cap_mb=25,
            )
            if self._post.config.strategy.compression == "bf16":
                self._ddp.register_comm_hook(objective.sums, _reduce_in_bf16)
        return self._ddp


class _Objective(nn.Module):
    """What DDP wraps, so that the step function sees the user's own model.

    The step's sums travel as the gradient of one more parameter. That saves a round trip, and
    gives a worker that has no batch something to call backward on.
    """

    def __init__(self, learner: Learner, workers: int) -> None:
        super().__init__()
        zeros = torch.zeros(_TALLIES + workers, dtype=torch.float32, device=learner.device)
        self.sums = nn.Parameter(zeros)
        # DDP advises against looking for unused parameters when its first step has none.
        self.never_used = nn.Parameter(zeros[:1].clone())
        self.model = learner.model
        self._learner = learner
        self._workers = workers
        self._sparse = [
            layer.weight
            for layer in learner.model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        ]

    def forward(
        self, batch: Batch | None, own: Tally, news: Callable[[Tally], list[float]] | None
    ) -> Tensor:
        loss = self._learner.objective(batch, own) if batch else None
        objective = self.sums.dot(self.sums.new_tensor(news(own)) if news else self.sums.detach())
        for weight in self._sparse:  # DDP insists on a sparse gradient from every worker
            no_rows = torch.empty(0, dtype=torch.int64, device=weight.device)
            objective = objective + nn.functional.embedding(no_rows, weight, sparse=True).sum()
        return objective if loss is None else objective + loss

    def take_sums(self) -> list[float]:
        means, self.sums.grad = self.sums.grad, None
        assert means is not None
        return [mean * self._workers for mean in means.tolist()]


def _reduce_in_bf16(sums: Tensor, bucket):  # type: ignore[no-untyped-def]
    """torch's own hook refuses CPUs, and the step's sums must stay exact.

    DDP rejects a hook whose annotations are text, as this file's are.
    """
    means = bucket.buffer().div_(dist.get_world_size())
    if means.is_sparse:
        return _summed(means).then(lambda done: done.value()[0])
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
