"""Runs on a host, and links the pretrained weights that it can get itself into the run's folder."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from dlctl.errors import SettingError
from dlctl.hf.hub import FOLDER_VARIABLE, download_weights, weights_in
from dlctl.protocol.task_specs import WeightsRequest


def link_weights(request: WeightsRequest) -> str | None:
    """Return why the host cannot get the weights, or None if it has. This is a remote call."""
    destination, source = Path(os.environ[FOLDER_VARIABLE]), Path(request["folder"])
    if name := request["name"]:
        try:
            report = functools.partial(print, flush=True)
            paths = download_weights(name, request["revision"], destination, report)
        except SettingError as error:
            return error.problem
    else:
        paths = {file: source / file for file in weights_in(source)}
    for file, path in paths.items():
        (destination / file).unlink(missing_ok=True)
        (destination / file).symlink_to(path)
    return None if paths else f"{source} has no weights"
