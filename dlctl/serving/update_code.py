"""Implements `dlctl serve --update-code`: a run's weights with its project's current code."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dlctl.errors import HostError, SettingError, SpecError
from dlctl.hosts.run_requirements import select_project_files
from dlctl.hosts.sync.manifest import copy_files
from dlctl.records.event_log import read_state
from dlctl.records.folder import RUN_FILE, RunFolder
from dlctl.spec.load.overrides import Override, apply_overrides
from dlctl.spec.load.references import check_factories
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.parse.document import Document, read_document
from dlctl.spec.run.config import RunConfig

# `model` is not updated, because the weights fit only the arguments that the run had.
_UPDATED_SETTINGS = (("predict",), ("example",), ("environment", "requirements"))


def project_run_file(folder: RunFolder) -> Path:
    """Return the run file that the run was started from, whose folder is its project."""
    state = read_state(folder)
    if not (state.project and Path(state.project).is_dir()):
        where = f"is no longer at {state.project}" if state.project else "was not recorded"
        hint = "serve without --update-code to use the run's saved code"
        raise SpecError(f"--update-code: the project {where}", hint)
    return Path(state.project, state.run_file or RUN_FILE)


def take_serving_settings(document: Document, run_file: Path) -> None:
    """Override the serving settings in `document` with those in the project's run file."""
    current = read_document(run_file)
    for key in _UPDATED_SETTINGS:
        value = current.data
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            apply_overrides(document, [Override(key, value, current.where(key))])


def check_served_factories(config: RunConfig, project: Path) -> Iterator[SettingError]:
    """Check only `model` and `predict`, because code that only training used may be gone."""
    errors = check_factories(config, project)
    return (error for error in errors if error.key[0] in ("model", "predict"))


def with_copied_project(file: RunFile, cleanup: contextlib.ExitStack) -> RunFile:
    """Copy the project, so that a replica which starts later is not affected by edits."""
    files = select_project_files(file.config, file.project).files
    try:
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dlctl-code-")))
        copy_files(file.project, files, copy)
    except OSError as error:
        hint = "check the file, and the space in the temporary folder (TMPDIR)"
        raise HostError(f"--update-code: cannot copy the project: {error}", hint) from None
    return dataclasses.replace(file, project=copy.resolve())
