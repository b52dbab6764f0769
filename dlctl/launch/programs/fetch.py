"""Brings the trained model and the hooks' outputs into the run folder."""

from __future__ import annotations

import os

from dlctl.agent.files import digest_of, inside
from dlctl.agent.folders import OUTPUTS, TRAINED
from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.host import Host
from dlctl.hosts.transfer import download, list_remote
from dlctl.launch.fleet import Fleet
from dlctl.records.folder import MODEL, RunFolder
from dlctl.spec.placement import Placement


def fetch_model(host: Host, folder: RunFolder) -> None:
    if not (remote := list_remote(host.connection, TRAINED).get(MODEL)):
        raise HostError(f"{host.name} no longer has the trained model", host=host.name)
    try:
        download(host.connection, remote, folder.model)
    except OSError as error:
        raise TrainingError(f"cannot write {folder.model}: {error.strerror}") from None


def fetch_outputs(placement: Placement, fleet: Fleet, folder: RunFolder) -> list[str]:
    """Returns a warning for each task whose outputs could not be had."""
    warnings = []
    paths = folder.outputs.rglob("*")
    # A resumed run's workers each got these, and only what they changed comes back.
    given = {p.relative_to(folder.outputs).as_posix(): digest_of(p) for p in paths if p.is_file()}
    fetched: dict[str, str] = {}
    for task in placement.workers:
        host, stem = fleet.hosts[task.host], task.name.file_stem
        try:
            if not host.is_connected:
                raise HostError(f"{host.name} cannot be reached")
            for name, remote in list_remote(host.connection, f"{OUTPUTS}/{stem}").items():
                if remote.digest in (given.get(name), fetched.get(name)):
                    continue
                if fetched.setdefault(name, remote.digest) != remote.digest:
                    name = f"{stem}/{name}"  # a lower rank wrote another file of this name
                if not os.path.isdir(path := inside(folder.outputs, name)):
                    download(host.connection, remote, path)
        except (DlctlError, OSError, ValueError) as error:
            if isinstance(error, StoppedError):
                raise
            reason = error.message if isinstance(error, DlctlError) else error
            warnings.append(f"the outputs of {task.name} were not fetched: {reason}")
    return warnings
