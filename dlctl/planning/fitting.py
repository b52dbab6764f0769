"""Finds the settings with which a run fits on some hosts, by tracing its memory."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from dlctl.agent.probe.torch_builds import version_numbers
from dlctl.errors import DlctlError, SettingError, SpecError
from dlctl.hosts.host import Host
from dlctl.hosts.remote_call import call_on_host
from dlctl.memory.precheck import MemoryCheck, without_estimate
from dlctl.planning.candidates import Candidate, CandidateFactory
from dlctl.planning.layouts import Layout
from dlctl.spec.run.sharding import OLDEST_TORCH_FOR_SHARDING, ShardingSettings
from dlctl.spec.run.strategy import ALL_REDUCE

logger = logging.getLogger(__name__)


class Fitter:
    """Searches each layout's settings, from those that cost no time to those that cost the most.

    Several threads may search at once. Closing it ends their tracing processes.
    """

    def __init__(self, factory: CandidateFactory, hosts: Mapping[str, Host]) -> None:
        self.warnings: list[str] = []
        self._factory, self._hosts = factory, hosts
        self._checks: list[MemoryCheck] = []
        self._is_closed = False
        self._remote_lock = threading.Lock()  # The end of a remote call ends all others there.

    def search(self, layout: Layout, examples: int) -> list[Candidate]:
        """Return the all-reduce candidates worth timing, or else the one nearest to fitting.

        Each worker has `examples` in a step. Sharding is tried only if the model does not fit
        without recomputing.
        """
        tried: list[Candidate] = []
        for sharding in self._shardings(layout):
            settings = {"strategy": {"kind": ALL_REDUCE}, **sharding}
            with contextlib.suppress(_Unsuitable):
                plain = self._largest_batch(layout, examples, settings | {"cache": {}})
                tried.append(plain)
                if plain.fits and plain.config.training.accumulate == 1:
                    break
                auto = settings | {"cache": {"default": "auto"}}
                recomputing = self._largest_batch(layout, examples, auto)
                batch_sizes = [each.config.training.batch_size for each in (plain, recomputing)]
                if not plain.fits or batch_sizes[1] > batch_sizes[0]:
                    tried.append(recomputing)
                if plain.fits:
                    break
        return [each for each in tried if each.fits] or sorted(tried, key=shortfall)[:1]

    def with_strategy(self, candidate: Candidate, strategy: Mapping[str, Any]) -> Candidate:
        """Return the candidate under another strategy, which needs no new trace."""
        other = self._factory.make(candidate.layout, candidate.settings | {"strategy": strategy})
        other.estimate = candidate.estimate
        return other

    def close(self) -> None:
        self._is_closed = True
        for check in self._checks:
            check.close()

    def _shardings(self, layout: Layout) -> Iterator[dict[str, Any]]:
        yield {"sharding.over": "none", "sharding.offload": False}
        versions = (version_numbers(self._hosts[name].facts["torch"] or "0") for name in layout)
        if min(versions) < OLDEST_TORCH_FOR_SHARDING:
            return
        hosts = [host for host, count in layout.items() for _ in range(count)]
        for scope in ShardingSettings().scopes(hosts, syncs_in_rounds=False)[1:]:
            yield {"sharding.over": scope, "sharding.offload": False}
        if self._factory.gpus:
            yield {"sharding.over": "all", "sharding.offload": True}

    def _largest_batch(
        self, layout: Layout, examples: int, settings: Mapping[str, Any]
    ) -> Candidate:
        """Take a step in one batch if that fits, and otherwise accumulate the fewest batches."""
        size = examples
        while True:
            batch = {"training.batch_size": size, "training.accumulate": examples // size}
            candidate = self._traced(layout, {**settings, **batch})
            most = candidate.estimate.max_batch_size if candidate.estimate else None
            # If no batch fits, the nearest miss is the smallest batch with recomputing.
            is_hopeless = not most and not settings["cache"]
            if candidate.fits or is_hopeless or size == 1:
                return candidate
            most = min(size - 1, most or 1)
            size = next(size for size in range(most, 0, -1) if examples % size == 0)

    def _traced(self, layout: Layout, settings: Mapping[str, Any]) -> Candidate:
        try:
            candidate = self._factory.make(layout, settings)
        except SpecError as error:
            if settings["sharding.over"] == "none":
                raise
            logger.info("not trying %s: %s", settings, error.message)
            raise _Unsuitable from None
        host = self._hosts[next(iter(layout))]

        def on_host(entry: str, request: Mapping[str, object]) -> object:
            with self._remote_lock:
                return call_on_host(host, entry, request)

        self._checks.append(check := MemoryCheck(candidate.file, require_fit=False))
        if self._is_closed:
            check.close()
        try:
            candidate.estimate = check.estimate(
                candidate.placement, on_host, host.facts["torch"], find_remedies=False
            )
        except SettingError:
            if settings["sharding.over"] == "none":
                raise
            raise _Unsuitable from None
        except DlctlError as error:
            warnings = without_estimate(error, candidate.config, require_fit=False).warnings
            if settings["sharding.over"] != "none":
                raise _Unsuitable from None
            self.warnings += warnings
        return candidate


class _Unsuitable(Exception):
    """The user's model or settings cannot be sharded in this way."""


def shortfall(candidate: Candidate) -> float:
    """Return the bytes by which a candidate is too large. It is negative if there is room."""
    report = candidate.report
    return report.tightest.tightest.excess(headroom=False) if report else 0
