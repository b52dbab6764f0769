"""This module reads and writes slurm.json, which ties a run folder to its Slurm job."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from dataclasses import dataclass

from dlctl.protocol.files import write_atomically
from dlctl.records.folder import RunFolder


@dataclass
class SlurmJob:
    """The job of a run's latest launch. The field names are frozen."""

    id: str
    is_submitted_by_dlctl: bool = True
    """False if the run was started inside a job of the user's, which dlctl never cancels."""
    settings_digest: str = ""
    """In a user's job that is requeued, this tells the run from others that the job started."""
    restarts: int = 0
    """How often a user's job had been requeued when it last started the run."""
    remote_folder: str | None = None
    """Under `slurm.login`, the name of the run's folder there. This folder then mirrors it."""
    outcome: str | None = None
    """The job's last state, once it has left the queue and its results are here."""

    @classmethod
    def of(cls, folder: RunFolder) -> SlurmJob | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(folder.slurm_job.read_text()))
        return None

    def save(self, folder: RunFolder) -> None:
        write_atomically(folder.slurm_job, json.dumps(dataclasses.asdict(self)).encode())
