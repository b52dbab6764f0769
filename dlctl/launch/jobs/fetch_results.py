"""Brings the trained model and the hooks' outputs into the run folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dlctl.errors import DlctlError, HostError, StoppedError, TrainingError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import download, list_remote
from dlctl.protocol.files import digest_of, safe_join
from dlctl.protocol.paths import OUTPUTS, TRAINED
from dlctl.records.folder import MODEL, RunFolder
from dlctl.spec.placement.tasks import Placement


def fetch_model(host: Host, folder: RunFolder) -> None:
    if not (remote := list_remote(host.client, TRAINED).get(MODEL)):
        raise HostError(f"{host.name} no longer has the trained model", host=host.name)
    try:
        download(host.client, remote, folder.model)
    except OSError as error:
        raise TrainingError(f"cannot write {folder.model}: {error.strerror}") from None


def fetch_outputs(placement: Placement, fleet: Fleet, folder: RunFolder) -> dict[str, str]:
    """Fetch what hooks wrote. Returns, for each host where that failed, the first reason."""
    failures: dict[str, str] = {}
    paths = folder.outputs.rglob("*")
    # A resumed run's workers each got these, and only what they changed comes back.
    given = {p.relative_to(folder.outputs).as_posix(): digest_of(p) for p in paths if p.is_file()}
    fetched: dict[str, str] = {}

    @contextlib.contextmanager
    def noting_failure(host: Host) -> Iterator[None]:
        try:
            yield
        except StoppedError:
            raise
        except (DlctlError, OSError, ValueError) as error:
            failures.setdefault(host.name, getattr(error, "message", str(error)))

    for task in placement.workers:
        host, stem = fleet.hosts[task.host], task.name.file_stem
        with noting_failure(host):
            if not host.is_connected:
                raise HostError(f"{host.name} cannot be reached")
            for name, remote in list_remote(host.client, f"{OUTPUTS}/{stem}").items():
                if remote.digest in (given.get(name), fetched.get(name)):
                    continue
                # A lower rank may have written another file or a folder under this name.
                is_taken = fetched.setdefault(name, remote.digest) != remote.digest
                if is_taken or _is_blocked(folder.outputs, name):
                    name = f"{stem}/{name}"
                try:
                    download(host.client, remote, safe_join(folder.outputs, name))
                except OSError as error:  # the other files may still fit
                    failures.setdefault(host.name, f"cannot write {name}: {error.strerror}")
    return failures


def _is_blocked(outputs: Path, name: str) -> bool:
    """Say whether a folder has this file's name, or a file that of one of its folders."""
    return (outputs / name).is_dir() or any((outputs / p).is_file() for p in Path(name).parents)
