"""Finds each candidate's step time: by real steps where they are quick, and else by prediction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dlctl.planning import step_model
from dlctl.planning.candidates import Candidate
from dlctl.planning.fitting import Fitter
from dlctl.planning.trials import TrialRunner
from dlctl.protocol.task_specs import TrialResult

# In a step that is quicker than this, the strategy's own overhead matters, and is cheap to measure.
_QUICK_SECONDS = 0.5
_LINK_BOUND_RATIO = 5
_SLOWEST_SHARDED_SECONDS = 30


class Timed(NamedTuple):
    """A candidate that fits, with its step time and the trial that this comes from."""

    candidate: Candidate
    step_seconds: float
    trial: TrialResult | None


class CandidateTimer:
    """Times all-reduce candidates, and those with parameter averaging that follow from them."""

    def __init__(
        self, trials: TrialRunner, fitter: Fitter, links: Mapping[tuple[str, str], float]
    ) -> None:
        self._trials, self._fitter = trials, fitter
        self._links = links

    def time(self, candidate: Candidate) -> Iterator[Timed]:
        config = candidate.config
        if len(candidate.layout) == 1:
            yield self._measured(candidate)
        elif config.sharding.over == "all":
            yield self._fully_sharded(candidate)
        else:
            alone = self._trials.time_compute_and_link(candidate)
            yield self._all_reduce(candidate, alone)
            yield from self._streaming(candidate, alone)

    def _slowest_link(self, candidate: Candidate) -> float:
        """Return the bytes a second of the slowest link between the candidate's hosts.

        Only neighbours were measured, so each host's best link also counts as a limit.
        """
        links, hosts = self._links.items(), candidate.layout.keys()
        between = [speed for pair, speed in links if set(pair) <= hosts]
        best = [max(speed for pair, speed in links if host in pair) for host in hosts]
        return min(between + best)

    def _measured(self, candidate: Candidate) -> Timed:
        trial = self._trials.time_steps(candidate)
        return Timed(candidate, trial["step_seconds"], trial)

    def _all_reduce(self, candidate: Candidate, alone: TrialResult) -> Timed:
        seconds = step_model.all_reduce_step_seconds(alone, candidate.config.training.accumulate)
        is_link_bound = alone["all_reduce_seconds"] > _LINK_BOUND_RATIO * alone["step_seconds"]
        if seconds < _QUICK_SECONDS and not is_link_bound:
            return self._measured(candidate)
        return Timed(candidate, seconds, alone)

    def _streaming(self, base: Candidate, alone: TrialResult) -> Iterator[Timed]:
        hosts, link = len(base.layout), self._slowest_link(base)
        settings = step_model.choose_streaming(alone, hosts, link)
        candidate = self._fitter.with_strategy(base, settings)
        if not candidate.fits:
            return
        strategy = candidate.config.strategy
        seconds = step_model.streaming_step_seconds(alone, strategy, hosts, link)
        # A real trial first sends the whole model to every host.
        if (
            max(seconds * strategy.averaging_frequency, alone["all_reduce_seconds"])
            < _QUICK_SECONDS
        ):
            yield self._measured(candidate)
        else:
            yield Timed(candidate, seconds, alone)

    def _fully_sharded(self, candidate: Candidate) -> Timed:
        """Time real steps, unless the link is so slow that its time can stand for a step's."""
        assert candidate.estimate, "only a trace shows that sharding is needed"
        footprint, accumulate = candidate.estimate.footprint, candidate.config.training.accumulate
        whole = footprint.parameter_bytes * len(candidate.placement.workers)
        seconds = step_model.fully_sharded_network_seconds(
            whole, accumulate, self._slowest_link(candidate)
        )
        if seconds > _SLOWEST_SHARDED_SECONDS:
            return Timed(candidate, seconds, None)
        return self._measured(candidate)
