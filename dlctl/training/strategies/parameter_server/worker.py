"""The parameter-server strategy, as it runs on a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from dlctl import torch_compat
from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import any_rank
from dlctl.errors import TrainingError
from dlctl.model.step_stats import NOT_FINITE_HINT, StepStats, check_loss_is_finite
from dlctl.training.checkpoints.parts import TrainState
from dlctl.training.checkpoints.resume import ResumePoint
from dlctl.training.checkpoints.state_dict import named_param_groups
from dlctl.training.dataloaders import uses_step_queue
from dlctl.training.strategies.base import StepOutcome, Strategy
from dlctl.training.strategies.parameter_server.client import ParameterServerClient
from dlctl.training.strategies.parameter_server.messages import Hyperparameters
from dlctl.training.strategies.parameter_server.shard import hyperparameters_of
from dlctl.training.worker_state import WorkerState


class ParameterServerStrategy(Strategy):
    """A worker pushes each gradient to the ps tasks, which make the update and send back weights.

    Losing a worker loses no applied step. Losing a ps task loses the steps since its checkpoint.
    """

    def setup(self, worker: WorkerState) -> None:
        super().setup(worker)
        runtime, checkpoint = self.runtime, worker.checkpoints.resume_point
        self._is_async = self.settings.is_async
        self._uses_step_queue = uses_step_queue(worker.loader.source, runtime.config)
        self._keys_set_by_worker = {"lr"}
        self._may_step = False
        self._client = ParameterServerClient(
            worker.engine.model,
            runtime.name,
            [ps_task.name for ps_task in runtime.with_role("ps")],
            runtime.open_channel,
            supplies_weights=runtime.rank == 0 and not checkpoint,
            compressed=self.settings.compression == "bf16",
            built_by_ps_tasks=worker.frozen.as_last_checked(),
        )
        if checkpoint and worker.hooks.has("post_update"):
            self._rerun_interrupted_hooks(checkpoint)

    def begin_steps(self, until: float) -> None:
        super().begin_steps(until)
        self.worker.timeline.enter("waiting")
        self._may_step = self._client.request("begin", until=until).may_step
        with self.worker.saver.updating():
            self._adopt_server_progress()

    def should_step(self) -> bool:
        return self._may_step and not (self._is_out_of_data or self.worker.hook_context.stop_wanted)

    def next_batches(self) -> StepBatches | None:
        worker = self.worker
        if self._uses_step_queue:
            step_numbers = self._steps_from_queue()
        else:
            step_numbers = self._steps_not_yet_taken(worker.progress.position)
        while step := worker.next_batches(step_numbers):
            if step.batches if self._is_async else step.end > worker.progress.position:
                return step
        return None

    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        worker, client = self.worker, self._client
        if batches is None:
            self._is_out_of_data = True
            return None
        local = worker.engine.forward_backward(batches.with_padding)
        self._prepare_gradients(local)
        worker.timeline.enter("communication")
        answer = client.push(
            local,
            self._param_groups_to_send(),
            position=0 if self._is_async else batches.end,
            spans=batches.spans if self._is_async else (),
            wants_sync_point=worker.wants_sync_point(worker.progress.step),
        )
        worker.timeline.enter("compute")
        worker.timeline.count_as_waiting(client.reply["held_seconds"])
        self._may_step = answer.may_step
        return StepOutcome(local if answer.applied else StepStats(), None, answer.applied)

    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        worker = self.worker
        self._adopt_server_progress()
        if outcome.is_applied and self._is_async:
            worker.hook_context.loss = outcome.local.loss
        # This is saved only if the hooks then finish, as they run in the same `updating` block.
        worker.last_hooked_step = worker.progress.step
        return worker.progress.step

    def end_steps(self) -> bool:
        worker = self.worker
        worker.timeline.enter("waiting")
        answer = self._client.request(
            "barrier", empty=self._is_out_of_data, wants_sync_point=worker.hook_context.stop_wanted
        )
        with worker.saver.updating():
            self._adopt_server_progress()
        return answer.epoch_is_complete or worker.epoch_is_complete

    def finish(self) -> None:
        self._client.request("leave")

    def at_sync_point(self, train_state: Callable[[], TrainState], save: bool) -> None:
        if self.runtime.rank == 0:
            self._client.request("train_state", {"train_state": train_state(), "save": save})
        any_rank(True)  # This barrier keeps gradients from arriving before the train state.

    def _prepare_gradients(self, local: StepStats) -> None:
        """Do what comes before an update: unscale, clip, run `pre_update`, and check for NaN."""
        worker, engine = self.worker, self.worker.engine
        check_loss_is_finite(local, local)
        worker.hook_context.loss = local.loss
        if not engine.has_gradients():
            return
        if self._is_async:
            engine.clip_gradients()
        else:  # The ps tasks clip the combined gradient.
            engine.scaler.unscale_(engine.optimizer)
        worker.hooks.call("pre_update")
        if not self._client.gradients_are_finite():
            if not engine.scaler.is_enabled():
                raise TrainingError("its gradient is not finite", NOT_FINITE_HINT)
            engine.model.zero_grad()  # fp16 has overflowed, and the scaler will lower its scale.
        engine.scaler.update()

    def _param_groups_to_send(self) -> list[Hyperparameters]:
        """Return only the values that this worker has set, as the ps tasks may adapt the rest."""
        optimizer, model = self.worker.engine.optimizer, self.worker.engine.model
        initial, groups = self.worker.initial_param_groups, []
        for index, group in enumerate(optimizer.param_groups):
            values = hyperparameters_of(group)
            if index >= len(initial):  # A hook has added this group.
                names = named_param_groups(optimizer, dict(model.named_parameters()))[index][
                    "params"
                ]
                groups.append(values | {"params": names})
                continue
            self._keys_set_by_worker |= {k for k in values if values[k] != initial[index].get(k)}
            groups.append({key: values[key] for key in self._keys_set_by_worker & values.keys()})
        return groups

    def _adopt_server_progress(self) -> None:
        """Take the run's progress from the last reply, which counts other workers' steps too."""
        worker, progress, reply = self.worker, self.worker.progress, self._client.reply
        (
            progress.step,
            progress.examples,
            progress.weight,
            progress.weighted_loss,
            progress.position,
            progress.updated,
        ) = reply["progress"]
        progress.consumed = reply["consumed"] or progress.consumed
        worker.hook_context.loss = reply["loss"]
        worker.advance_to(progress.step)

    def _steps_from_queue(self) -> Iterator[int]:
        """Claim step numbers from a counter that all workers share."""
        store, epoch = torch_compat.default_store(), self.worker.progress.epoch
        return (store.add(f"next-step/{epoch}", 1) - 1 for _ in itertools.count())

    def _steps_not_yet_taken(self, start: int) -> Iterator[int]:
        """Yield step numbers, skipping those that the other workers took without this one."""
        progress, step_size, number = self.worker.progress, self.worker.loader.layout.step_size, -1
        while True:
            number = max(number + 1, (progress.position - start) // step_size)
            yield number

    def _rerun_interrupted_hooks(self, checkpoint: ResumePoint) -> None:
        """Call `post_update` for a step that the ps tasks counted just before this worker died."""
        worker, context = self.worker, self.worker.hook_context
        if (step := self._last_unconfirmed_step(checkpoint)) is not None:
            context.step = step
            with worker.saver.reading():
                worker.hooks.call("post_update")
            context.step, worker.last_hooked_step = worker.progress.step, step
        any_rank(True)  # This barrier keeps anything from being saved until all have done so.

    def _last_unconfirmed_step(self, checkpoint: ResumePoint) -> int | None:
        """Return this worker's last counted step, unless its hooks are known to have run."""
        steps = checkpoint.train_state.get("unconfirmed", {})
        step = steps.get(str(self.runtime.name))
        is_missing = step is not None and self.worker.last_hooked_step < step
        if not self._is_async:  # Hooks may use collectives, so all workers run them or none does.
            [is_missing] = any_rank(is_missing)
            step = max(steps.values(), default=None)
        return step if is_missing else None
