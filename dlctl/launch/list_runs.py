"""Provides `dlctl.runs`, which lists, filters and sorts the runs under runs/."""

from __future__ import annotations

from collections.abc import Iterable

from dlctl.errors import SpecError, did_you_mean
from dlctl.records import listing
from dlctl.records.folder import RunFolder
from dlctl.records.listing import ListedRun
from dlctl.records.result import RunResult

_STATUSES = ("running", "waiting", "succeeded", "failed", "stopped")


def runs(
    *,
    tags: str | Iterable[str] = (),
    status: str | Iterable[str] = (),
    sort: str | None = None,
    mode: str | None = None,
) -> list[RunResult]:
    """Return the runs that have all of `tags` and any of `status`, as `dlctl runs` does."""
    return [run.result for run in list_runs(_as_list(tags), _as_list(status), sort, mode)]


def list_runs(
    tags: list[str], statuses: list[str], sort: str | None, mode: str | None
) -> list[ListedRun]:
    """Return the matching runs, the most recently active last, or with `sort` the best first."""
    for status in (status for status in statuses if status not in _STATUSES):
        hint = did_you_mean(status, _STATUSES) or f"choose from {', '.join(_STATUSES)}"
        raise SpecError(f"--status {status}: not a status", hint)
    if (order := listing.parse_mode(mode)) and not sort:
        raise SpecError("--mode is for --sort", "name a metric, like --sort eval_loss")
    found = [
        run
        for run in map(_listed, RunFolder.all())
        if set(tags) <= set(run.result.tags) and run.result.status in (statuses or _STATUSES)
    ]
    if sort and found:
        listing.check_reported("--sort", sort, [run.result for run in found])
        best = order or listing.usual_mode(sort)
        found.sort(key=lambda run: listing.sort_key(run.result.all_metrics, sort, best))
    return found


def _listed(folder: RunFolder) -> ListedRun:
    # A Slurm job that has stopped the run may have been queued again.
    summary = listing.read_summary(folder)
    if summary and (summary.result.status == "succeeded" or not folder.slurm_job.exists()):
        return summary
    from dlctl.launch.detached.status import run_status  # this takes long to import

    state = run_status(folder, None)
    return ListedRun(state.result(), state.last_event_at)


def _as_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
