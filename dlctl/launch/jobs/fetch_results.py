"""Fetches the trained model, and the files that hooks wrote, into the run folder."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path

from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import download, list_remote
from dlctl.protocol.files import digest_of, safe_join
from dlctl.protocol.paths import OUTPUTS, TRAINED
from dlctl.records.folder import MODEL, MODEL_FOLDER, RunFolder
from dlctl.spec.placement.tasks import Placement

logger = logging.getLogger(__name__)


def fetch_model(host: Host, folder: RunFolder) -> None:
    """Download model.safetensors, and a pretrained run's model/, from the first worker's host."""
    if not (files := list_remote(host.client, TRAINED)):
        raise HostError(f"{host.name} no longer has the trained model", host=host.name)
    logger.info("fetching the trained model from %s", host.name)
    partial = folder.path / f".{MODEL_FOLDER}.partial"
    try:
        if remote := files.pop(MODEL, None):
            download(host.client, remote, folder.model)
        names = {name.removeprefix(f"{MODEL_FOLDER}/"): remote for name, remote in files.items()}
        for name, remote in names.items():
            path = safe_join(partial, name)
            if not (path.exists() and digest_of(path) == remote.digest):  # the link may have failed
                download(host.client, remote, path)
        if names:
            shutil.rmtree(folder.model_folder, ignore_errors=True)
            partial.rename(folder.model_folder)
    except OSError as error:
        where = folder.model_folder if files else folder.model
        raise TrainingError(f"cannot write {where}: {error.strerror}") from None


def fetch_hook_outputs(placement: Placement, fleet: Fleet, folder: RunFolder) -> dict[str, str]:
    """Fetch what hooks wrote. Returns, for each host where that failed, the first reason."""
    failures: dict[str, str] = {}
    # Each worker of a resumed run was sent these files, so only those that it changed are fetched.
    files = (path for path in folder.outputs.rglob("*") if path.is_file())
    shipped = {path.relative_to(folder.outputs).as_posix(): digest_of(path) for path in files}
    fetched: dict[str, str] = {}

    def fetch_from(host: Host, task_folder: str) -> None:
        if not host.is_connected:
            raise HostError(f"{host.name} cannot be reached")
        for name, remote in list_remote(host.client, f"{OUTPUTS}/{task_folder}").items():
            if remote.digest in (shipped.get(name), fetched.get(name)):
                continue
            # A lower rank may have written another file, or a folder, under this name.
            is_taken = fetched.setdefault(name, remote.digest) != remote.digest
            if is_taken or _has_path_conflict(folder.outputs, name):
                name = f"{task_folder}/{name}"
            try:
                download(host.client, remote, safe_join(folder.outputs, name))
            except OSError as error:  # continue, as the other files may still fit
                failures.setdefault(host.name, f"cannot write {name}: {error.strerror}")

    for task in placement.workers:
        logger.debug("fetching the hook outputs of %s from %s", task.name, task.host)
        try:
            fetch_from(fleet.hosts[task.host], task.name.file_stem)
        except StoppedError:
            raise
        except DlctlError as error:
            failures.setdefault(task.host, error.message)
        except (OSError, ValueError) as error:
            failures.setdefault(task.host, str(error))
    return failures


def _has_path_conflict(outputs: Path, name: str) -> bool:
    """Return whether a folder has this file's name, or a file has the name of a parent folder."""
    return (outputs / name).is_dir() or any((outputs / p).is_file() for p in Path(name).parents)
