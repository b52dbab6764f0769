"""Estimates kept on disk, each for as long as all that it was made from stays the same."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dlctl.agent.probe import hardware
from dlctl.memory.accounting import TaskBudget, worst_excess
from dlctl.memory.input_tracking import changed_since, hash_inputs
from dlctl.memory.messages import Estimate, EstimateRequest
from dlctl.protocol.paths import cache_folder
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.placement.roles import has_several_workers

_MOST_ENTRIES = 200
# Free memory is never probed the same twice.
_PLAN_TOLERANCE = 0.02
# Settings that change no step's memory, so that a sweep over them is traced once.
# The cluster and the threads do count, and are compared as the question resolved them.
_IRRELEVANT = {
    "name": True,
    "cluster": True,
    **dict.fromkeys(["stats", "tensorboard", "checkpoint", "recovery"], True),
    "training": {"epochs", "steps", "threads"},
}
_NATIVE_VARIABLES = ("PYTHON", "TORCH", "PYTORCH", "ATEN", "ONEDNN", "DNNL", "MKL", "OMP")


class EstimateCache:
    def __init__(self, run: RunFile, mode: str, environment: Mapping[str, str]) -> None:
        config = run.config
        self._environment, self._opened = environment, time.time()
        named = [*config.environment.variables, *config.environment.forward]
        named += sorted(name for name in environment if name.startswith(_NATIVE_VARIABLES))
        subject = [
            repr(config.model_dump(exclude=_IRRELEVANT)),  # type: ignore[arg-type]
            [environment.get(name) for name in named],
            [str(run.project), mode, sys.executable, platform.node(), has_several_workers(config)],
            hardware.torch_build().get("version"),
        ]
        name = hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:32]
        self._path = cache_folder() / "memory" / f"{name}.json"
        self._entry: dict[str, Any] | None = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(self._path.read_text())
            if hash_inputs(entry["dependencies"], environment) == entry["state"]:
                self._entry = entry

    @property
    def has_entry(self) -> bool:
        return self._entry is not None

    def find(self, question: EstimateRequest) -> Estimate | None:
        if self._entry is None or question.verify:
            return None
        try:
            asked = EstimateRequest.model_validate({**self._entry["question"], "config": ""})
            estimate = Estimate.model_validate(self._entry["estimate"])
        except (ValueError, KeyError, TypeError):
            return None
        if (asked.device, asked.threads) != (question.device, question.threads):
            return None
        # The model sees the number of workers, and they share data.eval.
        if _roles(asked.seats) != _roles(question.seats):
            return None
        estimate.measured_peak_bytes = None
        if asked.seats == question.seats and asked.find_max_batch >= question.find_max_batch:
            return estimate
        if question.find_max_batch or not _suits(estimate, asked.seats, question.seats):
            return None
        estimate.max_batch_size = None
        return estimate

    def save(self, question: EstimateRequest, reply: Mapping[str, Any]) -> None:
        """A cache that cannot be written is no reason to stop."""
        if question.verify or changed_since(reply["dependencies"], self._opened):
            return  # after an edit during the trace, the estimate is of the file as it was
        entry = {
            **reply,
            "state": hash_inputs(reply["dependencies"], self._environment),
            "question": question.model_dump(mode="json", exclude={"config"}),
        }
        folder = self._path.parent
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
                json.dump(entry, file)
            os.replace(file.name, self._path)
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
                old.unlink()


def _roles(seats: Sequence[TaskBudget]) -> list[str]:
    return sorted(seat.duty.role for seat in seats)


def _suits(estimate: Estimate, before: Sequence[TaskBudget], now: Sequence[TaskBudget]) -> bool:
    """Whether an estimate that was made for other budgets is the answer for these too."""
    if estimate.plan is None:
        return worst_excess(estimate.needs, now, headroom=False) <= 0
    then, over = (worst_excess(estimate.needs, seats, headroom=True) for seats in (before, now))
    if not estimate.plan.added_flops and not estimate.needs.offloaded_bytes:
        return over <= 0
    return over <= 0 and then - over <= _PLAN_TOLERANCE * estimate.needs.peak_bytes
