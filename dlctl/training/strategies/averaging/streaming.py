"""Streaming parameter averaging, after Streaming DiLoCo (Douillard and others, 2025)."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dlctl.data.loader import StepBatches
from dlctl.distributed.collectives import any_rank
from dlctl.model.rows import SavedRows, copy_saved, has_rows_for, is_sharded, local_part
from dlctl.model.tensors import ModelTensors
from dlctl.spec.placement.roles import assign_to_shards
from dlctl.training.strategies.averaging.exchange import Exchange, Exchanger
from dlctl.training.strategies.averaging.local_sgd import AveragingStrategy
from dlctl.training.strategies.averaging.reduce import can_be_averaged
from dlctl.training.strategies.averaging.rounds import RoundSummary
from dlctl.training.strategies.base import StepOutcome
from dlctl.training.worker_state import WorkerState


class StreamingStrategy(AveragingStrategy):
    """Streaming DiLoCo: fragments are averaged in turn, and training goes on while each travels.

    A fragment is sent at a fixed step of the round and applied `overlap` steps later, so the link's
    speed never changes the result. The workers' models are the same only after `_merge`, which
    comes before an evaluation or the end of an epoch. A checkpoint does not merge them: it stores
    the shared weights, and each worker's own.

    Each arrival commits the step at which its fragment was sent. A worker that is lost takes a
    survivor's own weights, and all repeat the steps since that commit.
    """

    _weights: list[float]
    """How much this worker has trained on since it sent each fragment, and since the merge."""

    def setup(self, worker: WorkerState) -> None:
        super().setup(worker)
        self._tensors = ModelTensors(worker.engine.model)
        self._exchanger = Exchanger(self.runtime, worker.sharded.groups if worker.sharded else None)
        self._in_flight: Exchange | None = None
        self._has_round_hooks = worker.hooks.has("on_round")
        self._is_merged, self._waited_seconds = True, 0.0
        self._saved_own_state: Mapping[str, Any] = {}
        self._has_resumed = bool(worker.checkpoints.resume_point)
        self._streamed: set[str] = set()
        self._fragments: list[list[str]] = []
        self._sent_fragments: dict[int, list[str]] = {}
        self._start_rounds(worker.progress.step)

    def begin_steps(self, until: float) -> None:
        super().begin_steps(until)
        # A run that takes no step keeps the shared weights, so a worker's own are loaded only now.
        with self.worker.saver.updating(commits=False):
            self._is_merged = False
            self._load_own_state(self._saved_own_state)
            self._saved_own_state = {}
        if self._has_resumed and (sharded := self.worker.sharded):
            # Only some of a replica's workers may have had their own weights to load.
            whole = [each for each in self._tensors.parameters.values() if not is_sharded(each)]
            sharded.groups.broadcast_over_step(whole)
        self._has_resumed = False

    def should_step(self) -> bool:
        is_interrupted = self._is_out_of_data or self._sync_point_requested
        return not is_interrupted and self._clock < self._until

    def forward_backward(self, batches: StepBatches | None) -> StepOutcome | None:
        return super().forward_backward(batches) if self._round.has_more_data else None

    def count_step(self, batches: StepBatches | None, outcome: StepOutcome) -> int:
        self._weights = [weight + outcome.local.weight for weight in self._weights]
        return super().count_step(batches, outcome) + self._steps_in_flight

    def after_step(self) -> None:
        self._clock += 1
        if self._clock >= self._until:
            return
        settings, steps = self.settings, self._clock - self._rounds_began_at
        if (fragment := settings.fragment_sent_after(steps)) is not None:
            self._in_flight = self._send([fragment], overlaps=settings.overlap > 0)
        if self._in_flight and self._clock == self._sent_at + settings.overlap:
            ends_round = (steps - settings.overlap) % settings.averaging_frequency == 0
            self._receive(before_hooks=(runs_hooks := ends_round and self._has_round_hooks))
            if runs_hooks and not self._is_out_of_data:
                self._commit_present_step(run_hooks=True)

    def end_steps(self) -> bool:
        if self._in_flight:  # A merge follows.
            self._receive(before_hooks=self._has_round_hooks)
        self.worker.timeline.enter("waiting")
        if self._is_out_of_data or self._clock >= self._until or self._stop_requested:
            self._merge()
            return super().end_steps()
        self._commit_present_step(run_hooks=False)
        return False

    @property
    def has_one_model(self) -> bool:
        return self._is_merged

    # Checkpoints

    def on_commit(self) -> None:
        if self._is_merged:  # A hook may have changed the model, in the same way on all workers.
            super().on_commit()

    def state_dict(self) -> dict[str, Any]:
        schedule = {"began_at": self._rounds_began_at, "clock": self._committed_clock}
        return super().state_dict() | {"streaming": schedule | {"names": sorted(self._streamed)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if saved := state.get("streaming"):
            self._rounds_began_at = saved["began_at"]
            self._clock = self._committed_clock = saved["clock"]
        self._global.track_trainable()
        summary = RoundSummary(changed=self._global.changed())
        changed = self._changed_names(summary.combine(summary.gather()))
        # A layer that a hook has just unfrozen joins at the next arrival, as it would have.
        self._add_to_fragments(saved["names"] if saved else changed)
        if count := len((self._streamed | changed) & self._tensors.parameters.keys()):
            self.settings.check_fragments(count)

    def rank_state_dict(self) -> dict[str, Any]:
        if self._is_merged:
            return {}
        tensors = self._tensors.all()
        return {"model": {n: tensors[n] for n in self._global.values}, "weights": self._weights}

    def load_rank_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_own_state = state

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        """Load a worker's own weights, unless they are other rows than it holds, or not finite."""
        saved, parameters = state.get("model", {}), self._tensors.parameters
        for name in saved.keys() & parameters.keys():
            if isinstance(rows := saved[name], SavedRows) and not has_rows_for(
                parameters[name], rows
            ):
                return
            loaded = copy_saved(torch.empty_like(parameters[name]), saved[name])
            if not local_part(loaded).isfinite().all():
                return
        if saved:
            self._global.track_trainable(saved)
            self._tensors.load(saved)
            is_same_count = len(state["weights"]) == len(self._weights)
            self._weights = state["weights"] if is_same_count else [1.0] * len(self._weights)

    # Exchanges

    def _start_rounds(self, step: int) -> None:
        self._clock = step
        """The step number. It also counts on while this worker is out of data, and others not."""
        self._rounds_began_at = self._committed_clock = self._sent_at = self._clock
        self._weights = [0.0] * (self.settings.fragments + 1)

    @property
    def _steps_in_flight(self) -> int:
        return self._in_flight.summary.steps if self._in_flight else 0

    def _summarize(self) -> RoundSummary:
        return replace(
            self._round,
            updated=self.worker.progress.updated,
            wants_sync_point=self._wants_sync_point(),
            wants_stop=self.worker.hook_context.stop_wanted,
            changed=self._global.changed(),
            fragment_weights=list(self._weights),
            waited_seconds=self._waited_seconds,
            reshaped=self._global.reshaped(),
        )

    def _begin_summary(self) -> None:
        last = self._round
        self._round = RoundSummary(position=last.position, has_more_data=last.has_more_data)

    def _changed_names(self, total: RoundSummary) -> set[str]:
        flags = zip(self._tensors.all().items(), total.changed, strict=True)
        return {name for (name, tensor), flag in flags if flag and can_be_averaged(tensor)}

    def _add_to_fragments(self, new_names: Iterable[str]) -> None:
        """Stream these tensors too. The buffers go in the last fragment."""
        names, parameters = set(new_names), self._tensors.parameters
        if self._fragments and names <= self._streamed:
            return
        self._streamed |= names
        self._global.track_trainable(self._streamed)
        sizes = {name: each.numel() for name, each in parameters.items() if name in self._streamed}
        self._fragments = assign_to_shards(sizes, self.settings.fragments)
        self._fragments[-1] += sorted(self._streamed - parameters.keys())

    def _send(self, fragments: Iterable[int], *, overlaps: bool, buffers: bool = True) -> Exchange:
        """Begin to exchange these fragments. A change that is not finite fails here, unsent."""
        worker, exchanger, shared = self.worker, self._exchanger, self._global.values
        tensors, parameters = self._tensors.all(), self._tensors.parameters

        def is_sent(name: str) -> bool:
            # A buffer that began infinite has no delta, and waits for a merge.
            return name in parameters or (buffers and bool(shared[name].isfinite().all()))

        names_in = {number: [*filter(is_sent, self._fragments[number])] for number in fragments}
        names = [name for each in names_in.values() for name in each]
        self._global.check_model_is_finite(names)
        summary = self._summarize()
        host_summary = exchanger.combine_on_host(summary)
        reshaped = set(itertools.compress(self._tensors.buffers(), host_summary.reshaped))
        for fragment, each in names_in.items():
            means = exchanger.mean_on_host(
                {name: tensors[name] for name in each if name not in reshaped},
                summary.fragment_weights[fragment],
                host_summary.fragment_weights[fragment],
            )
            self.runtime.streams.synchronize()  # No work that may still be stuck gets saved.
            with worker.saver.updating(commits=False):
                self._tensors.load(means)
            del means
        compression = self.settings.compression if exchanger.has_peers else "none"
        exchange = exchanger.start(
            summary,
            host_summary,
            {name: (shared[name], compression if name in parameters else "none") for name in names},
            lambda name: self._global.delta(name, tensors[name]),
        )
        if overlaps:
            worker.saver.prepare_commit()
        self._sent_at, self._sent_fragments = self._clock, names_in
        self._begin_summary()
        return exchange

    def _wait_for(self, exchange: Exchange) -> RoundSummary:
        timeline = self.worker.timeline
        timeline.enter("communication")
        self._exchanger.finish(exchange)
        total = exchange.summary.combine(exchange.rows)
        # The last worker to reach the previous exchange waited only for the link.
        timeline.count_as_waiting(self._waited_seconds - total.waited_seconds)
        self._waited_seconds = timeline.enter("compute")
        return total

    def _apply(self, exchange: Exchange, total: RoundSummary) -> None:
        """Take the outer step for the fragments that have arrived. The update lock must be held."""
        tensors = self._tensors.all()
        senders = [exchange.summary.combine(rows) for rows in exchange.rows.split(1)]
        for fragment, names in self._sent_fragments.items():
            self._weights[fragment] -= exchange.summary.fragment_weights[fragment]
            weights = [sender.fragment_weights[fragment] for sender in senders]
            for name in names if any(weights) else ():
                like = local_part(self._global.values[name])
                mean, sent = exchange.mean_and_own(name, like, weights)
                self._global.streaming_outer_step(name, tensors[name], mean, sent)
                del mean, sent
        if not total.steps:  # A checkpoint's name must tell these weights from the last ones.
            self.worker.progress.sync_points += 1

    def _receive(self, *, before_hooks: bool) -> None:
        """Apply the fragment in flight, and commit the step at which it was sent.

        A run that resumed from that commit would skip `on_round`. So if that comes next, the commit
        is not saved until the hooks have run.
        """
        exchange, self._in_flight = self._in_flight, None
        assert exchange
        total = self._wait_for(exchange)
        if before_hooks:  # A peer that died during the overlap must not cost the last commit.
            self.worker.timeline.enter("waiting")
            any_rank(True)
            self.worker.timeline.enter("compute")
        self._stop_requested = total.wants_stop
        self._is_out_of_data = not total.has_more_data
        self._sync_point_requested = total.wants_sync_point
        with self.worker.saver.updating():
            if before_hooks:
                self.worker.saver.require_confirmation()
            self._apply(exchange, total)
            self._count_steps(total)
            self._add_to_fragments(self._changed_names(total))
            self._committed_clock = self._sent_at

    # Sync points

    def _commit_present_step(self, *, run_hooks: bool) -> None:
        """Count the steps since the last fragment was sent, and change no weights."""
        self.worker.timeline.enter("waiting")
        summary = self._summarize()
        total = summary.combine(summary.gather())
        self.worker.timeline.enter("compute")
        self._begin_summary()
        with self._committing_round(total, run_hooks=run_hooks):
            self._committed_clock = self._clock

    def _merge(self) -> None:
        """Average all fragments at once, and give every worker the shared weights."""
        worker, parameters = self.worker, self._tensors.parameters
        self._global.check_model_is_finite()
        summary = self._summarize()
        rows = summary.gather()
        total = summary.combine(rows)
        self._is_out_of_data = not total.has_more_data
        has_stepped = worker.progress.step + total.steps > self._rounds_began_at
        worker.timeline.enter("communication")
        with worker.saver.updating(commits=False):
            self._add_to_fragments(self._changed_names(total))

        exchange, buffer_deltas = None, {}
        if total.fragment_weights[-1] and not self._trains_alone:
            exchange = self._send(range(self.settings.fragments), overlaps=False, buffers=False)
            self._wait_for(exchange)
            worker.timeline.enter("communication")
            weights = [summary.combine(rows[each]).fragment_weights[-1] for each in self._replicas]
            only_buffers = [False] * len(parameters) + total.changed[len(parameters) :]
            shares, rank = self._shares(weights), self.runtime.rank
            buffer_deltas = self._global.average_deltas(only_buffers, total.reshaped, shares, rank)
            self.runtime.streams.synchronize()

        worker.timeline.enter("compute")
        self._begin_summary()
        with self._committing_round(total, run_hooks=has_stepped):
            if exchange:
                self._apply(exchange, total)
                self._global.outer_step(buffer_deltas)
            if not self._trains_alone:
                self._global.copy_to_model()
            self._is_merged = True
            self._start_rounds(worker.progress.step + total.steps)
