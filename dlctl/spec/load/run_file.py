"""This module loads a run file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dlctl.errors import SpecError
from dlctl.spec.limits import check_aliases
from dlctl.spec.load.references import check_references
from dlctl.spec.load.spec_file import CliOverrides, PathLike, SpecFile, build_spec_file
from dlctl.spec.parse.document import Document, read_document
from dlctl.spec.run.config import RunConfig

RunFile = SpecFile[RunConfig]


def load_run_file(path: PathLike, *, project: Path | None = None, **changes: Any) -> RunFile:
    """Load and check a run file. `project` defaults to the file's folder."""
    path = Path(path)
    project = (project or path.parent).resolve()
    document = _read(path)
    return build_spec_file(
        RunConfig, document, path.parent, project, CliOverrides(**changes), check_references
    )


def _read(path: Path) -> Document:
    if path.suffix == ".py":
        hint = "only `dlctl train` takes a script; `dlctl init` writes a run file to start from"
        raise SpecError(f"{path} is a script, not a run file", hint)
    if (path / "run.yaml").is_file():
        raise SpecError(f"{path} is a folder", f"did you mean {path / 'run.yaml'}?")
    document = read_document(path)
    if not isinstance(document.data, dict):
        raise document.error((), "expected a mapping of settings", "like model: model.py:build")
    if "jobs" in document.data and "model" not in document.data:
        raise SpecError(f"{path} is a cluster spec, not a run file", "pass it with --cluster")
    if "*" in document.text:
        settings = {key: value for key, value in document.data.items() if key != "cluster"}
        check_aliases(settings, len(document.text), str(path))
    return document
