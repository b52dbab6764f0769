"""This module has a small class for each tracker, around the tracker's own client."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dlctl.protocol.events import EndStatus
from dlctl.records.stored_settings import as_text

_MLFLOW_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class Reading(NamedTuple):
    """These are the metrics of one event."""

    time: float
    step: int
    values: dict[str, float]


class Tracker(ABC):
    """This is one run in an experiment tracker. Any method may raise, and is then tried again."""

    @abstractmethod
    def open(self, run_id: str | None, folder: Path) -> str:
        """Continue the tracker's run with this ID, or start one. Return its ID."""

    @abstractmethod
    def describe(self, settings: Mapping[str, Any], tags: Sequence[str]) -> None:
        """Record the settings of a launch, which a resume may have changed."""

    @abstractmethod
    def log(self, readings: Sequence[Reading]) -> None: ...

    @abstractmethod
    def close(self, status: EndStatus | None) -> None:
        """Send all that is left. `status` is None if the run goes on."""


class MlflowTracker(Tracker):
    """This follows MLFLOW_TRACKING_URI, MLFLOW_EXPERIMENT_NAME and MLflow's other variables."""

    def open(self, run_id: str | None, folder: Path) -> str:
        # The client's own retries would hide for minutes that the server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        import mlflow

        run = mlflow.active_run() or mlflow.start_run(run_id, run_name=folder.name)
        self._client, self._id = mlflow.MlflowClient(), run.info.run_id
        return self._id

    def describe(self, settings: Mapping[str, Any], tags: Sequence[str]) -> None:
        """MLflow never changes a parameter, so a changed setting becomes the tag `resumed.KEY`."""
        from mlflow.entities import Param, RunTag

        known = self._client.get_run(self._id).data.params
        texts = {_mlflow_name(key): as_text(key, value)[:500] for key, value in settings.items()}
        changed = {f"resumed.{k}": v for k, v in texts.items() if known.get(k, v) != v}
        all_tags = changed | {_mlflow_name(tag): "true" for tag in tags}
        self._client.log_batch(
            self._id,
            params=[Param(key, text) for key, text in texts.items() if key not in known],
            tags=[RunTag(*each) for each in all_tags.items()],
        )

    def log(self, readings: Sequence[Reading]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(name), value, int(each.time * 1000), each.step)
            for each in readings
            for name, value in each.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, status: EndStatus | None) -> None:
        if status:
            self._client.set_terminated(self._id, _MLFLOW_STATUSES[status])


class WandbTracker(Tracker):
    """This follows WANDB_PROJECT, WANDB_MODE and the other variables of Weights & Biases."""

    def open(self, run_id: str | None, folder: Path) -> str:
        import wandb

        run_id = run_id or os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex()
        self._run = wandb.run or wandb.init(
            id=run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder,
            # This process's output and hardware say nothing about the run.
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
        )
        # wandb's own step may never go back, but a run does after a fault.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def describe(self, settings: Mapping[str, Any], tags: Sequence[str]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.tags = list(dict.fromkeys([*(self._run.tags or ()), *tags]))

    def log(self, readings: Sequence[Reading]) -> None:
        for each in readings:
            self._run.log(each.values | {"step": each.step})

    def close(self, status: EndStatus | None) -> None:
        self._run.finish(exit_code=int(status == "failed"))


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MlflowTracker, "wandb": WandbTracker}


def _mlflow_name(name: str) -> str:
    """MLflow takes a name only if it would do as a relative path."""
    parts = re.sub(r"[^\w.\- /]", "_", name)[:240].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")
