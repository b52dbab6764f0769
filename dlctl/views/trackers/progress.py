"""This module stores how much of a run one tracker has been sent."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path

from dlctl.protocol.files import write_atomically
from dlctl.records.folder import RunFolder


@dataclasses.dataclass
class TrackerProgress:
    """This is logs/mlflow.json or logs/wandb.json. The field names are frozen."""

    launch: str = ""
    """The first launch in the run folder that this is about."""
    run_id: str | None = None
    """The tracker's own ID of the run."""
    offset: int = 0
    """How many bytes of events.jsonl have been sent."""
    error: str | None = None
    """Why the last attempt failed, if it did."""

    @classmethod
    def load(cls, folder: RunFolder, tracker: str) -> TrackerProgress:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((folder.logs / f"{tracker}.json").read_bytes()))
        return cls()

    @staticmethod
    def log_path(folder: RunFolder, tracker: str) -> Path:
        return folder.logs / f"{tracker}.log"

    def save(self, folder: RunFolder, tracker: str) -> None:
        data = json.dumps(dataclasses.asdict(self)).encode()
        write_atomically(folder.logs / f"{tracker}.json", data, sync=False)
