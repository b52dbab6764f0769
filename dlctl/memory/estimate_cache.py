"""This module caches estimates on disk, so that an unchanged run is not traced again."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import platform
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlctl.agent.probe import hardware
from dlctl.memory.accounting import TaskBudget, worst_excess
from dlctl.memory.input_tracking import TraceInputs, changed_since, hash_inputs
from dlctl.memory.messages import Estimate, EstimateReply, EstimateRequest, StepMode
from dlctl.protocol.paths import cache_folder
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.placement.roles import has_several_workers
from dlctl.spec.run.config import RunConfig

_MOST_ENTRIES = 200
# Free memory varies between probes, so a plan is reused if it leaves at most this much more of the
# peak unused.
_PLAN_TOLERANCE = 0.02
# These settings do not change a step's memory, so a sweep over them is traced only once. The
# cluster and the threads do matter, but `find` compares them in the request's resolved form.
_IRRELEVANT_SETTINGS = {
    "name": True,
    "cluster": True,
    **dict.fromkeys(["stats", "tensorboard", "checkpoint", "recovery", "tags", "track"], True),
    "environment": {"keep_warm"},
    "training": {"epochs", "steps", "threads"},
}
_LIBRARY_VARIABLE_PREFIXES = ("PYTHON", "TORCH", "PYTORCH", "ATEN", "ONEDNN", "DNNL", "MKL", "OMP")


def memory_settings(config: RunConfig) -> str:
    """Return the settings that a trace depends on, as text."""
    settings = config.model_dump(exclude=_IRRELEVANT_SETTINGS)  # type: ignore[arg-type]
    arguments = settings["optimizer"]["args"]
    for name in ("lr", "weight_decay"):  # zero may skip work, and less is refused
        if isinstance(arguments.get(name), float) and 0 < arguments[name] < math.inf:
            arguments[name] = "positive"
    return repr(settings)


class EstimateCache:
    """The cached estimate for one run file, which is valid until one of its inputs changes.

    An entry that cannot be read, such as one from another version of dlctl, counts as missing.
    """

    def __init__(self, run: RunFile, mode: StepMode, environment: Mapping[str, str]) -> None:
        config = run.config
        self._environment, self._opened_at = environment, time.time()
        variables = [*config.environment.variables, *config.environment.forward]
        variables += sorted(
            name for name in environment if name.startswith(_LIBRARY_VARIABLE_PREFIXES)
        )
        key = [
            memory_settings(config),
            [environment.get(name) for name in variables],
            [str(run.project), mode, sys.executable, platform.node(), has_several_workers(config)],
            hardware.torch_build().get("version"),
        ]
        self._path = _path_for(key)
        self._request_path = _path_for([str(run.project), mode, repr(config.cluster)])
        self._entry: dict[str, Any] | None = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(self._path.read_text())
            if hash_inputs(TraceInputs(**entry["inputs"]), environment) == entry["inputs_hash"]:
                self._entry = entry

    @property
    def has_entry(self) -> bool:
        """Whether an entry with unchanged inputs exists. It may still be for other budgets."""
        return self._entry is not None

    def last_request(self, config: str) -> EstimateRequest | None:
        """Return the project's last request for this cluster, with `config` as its settings."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            request = json.loads(self._request_path.read_text())
            return EstimateRequest.model_validate({**request, "config": config})
        return None

    def find(self, request: EstimateRequest) -> Estimate | None:
        """Return the cached estimate if it also answers this request."""
        if self._entry is None or request.verify:
            return None
        try:
            cached = EstimateRequest.model_validate({**self._entry["request"], "config": ""})
            estimate = Estimate.model_validate(self._entry["estimate"])
        except (ValueError, KeyError, TypeError):
            return None
        if not is_for_same_tasks(cached, request):
            return None
        estimate.measured_peak_bytes = None
        has_searched = cached.find_max_batch >= request.find_max_batch
        has_searched &= cached.find_remedies >= request.find_remedies
        if cached.budgets == request.budgets and has_searched:
            return estimate
        if estimate.sharding:  # It depends on where the workers are, and on their exact budgets.
            return None
        if request.find_max_batch or not _holds_for_budgets(
            estimate, cached.budgets, request.budgets
        ):
            return None
        estimate.max_batch_size = None
        return estimate

    def save(self, request: EstimateRequest, reply: EstimateReply) -> None:
        """Store an estimate. A cache that cannot be written is not an error."""
        if request.verify or changed_since(reply.inputs, self._opened_at):
            return  # a file was edited during the trace, so the estimate may be out of date
        self._entry = entry = {
            "estimate": reply.estimate.model_dump(mode="json"),
            "inputs": dataclasses.asdict(reply.inputs),
            "inputs_hash": hash_inputs(reply.inputs, self._environment),
            "request": request.model_dump(mode="json", exclude={"config"}),
        }
        folder = self._path.parent
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            _write(self._path, entry)
            if not request.find_max_batch:  # That is a report's request, and no run's.
                _write(self._request_path, entry["request"])
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
                old.unlink()


def is_for_same_tasks(first: EstimateRequest, second: EstimateRequest) -> bool:
    """Return whether two requests differ in nothing that a trace sees, though budgets may."""
    if (first.device, first.threads) != (second.device, second.threads):
        return False
    # The roles matter, as the model sees the number of workers, and they share data.eval.
    return _roles(first.budgets) == _roles(second.budgets)


def _path_for(key: object) -> Path:
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    return cache_folder() / "memory" / f"{name}.json"


def _write(path: Path, content: object) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(json.dumps(content))
    os.replace(file.name, path)


def _roles(budgets: Sequence[TaskBudget]) -> list[str]:
    return sorted(budget.task_role.role for budget in budgets)


def _holds_for_budgets(
    estimate: Estimate, old: Sequence[TaskBudget], new: Sequence[TaskBudget]
) -> bool:
    """Return whether an estimate that was made for the `old` budgets holds for the `new` ones."""
    if estimate.plan is None:
        return worst_excess(estimate.footprint, new, headroom=False) <= 0
    old_excess, new_excess = (
        worst_excess(estimate.footprint, budgets, headroom=True) for budgets in (old, new)
    )
    if not estimate.plan.added_flops and not estimate.footprint.offloaded_bytes:
        return new_excess <= 0
    return (
        new_excess <= 0
        and old_excess - new_excess <= _PLAN_TOLERANCE * estimate.footprint.peak_bytes
    )
