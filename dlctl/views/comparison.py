"""This module provides `dlctl.compare`, which finds what differs between runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dlctl.errors import SpecError
from dlctl.protocol.files import list_files
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.records.result import RunResult, strict_json
from dlctl.records.stored_settings import as_text, flat_settings
from dlctl.spec.units import format_number, format_size
from dlctl.views.history import RunHistory

_MAX_FILES_SHOWN = 5


class Row(NamedTuple):
    """This is one line of a comparison, as text, with a cell for each run."""

    label: str
    cells: list[str]


class Comparison:
    """This holds some runs' results, and the settings and files in which they differ."""

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        names = [folder.path.name for folder in folders]
        is_clear = len(set(names)) == len(names)
        self.names = names if is_clear else [display_path(folder.path) for folder in folders]
        self._histories = [RunHistory(folder) for folder in folders]
        self.runs: list[RunResult] = [history.state.result() for history in self._histories]
        self.settings = _differences([flat_settings(folder) for folder in folders])
        """For each setting that differs, its value in each run, or None where the run lacks it."""
        # A run file is shipped with the code, but its differences are among the settings.
        run_files = {history.state.run_file for history in self._histories}
        files = _differences([list_files(folder.code) for folder in folders])
        self.changed_files = sorted(f for f in files.keys() - run_files if "__pycache__" not in f)

    def to_json(self) -> dict[str, Any]:
        runs = [
            result.to_json() | _speed_and_memory(history)
            for result, history in zip(self.runs, self._histories, strict=True)
        ]
        code = {"code_differs": bool(self.changed_files), "changed_files": self.changed_files}
        return strict_json({"runs": runs, "settings": self.settings, **code})

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no network, with the runs' curves on top of each other."""
        from dlctl.views.comparison_page import comparison_page  # jinja2 is slow to import

        page = comparison_page(self.names, self._histories, self.sections(), self.describe_code())
        try:
            Path(path).write_text(page, "utf-8", errors="replace")
        except OSError as error:
            problem = f"--html: cannot write {os.fspath(path)}: {error.strerror}"
            raise SpecError(problem, "name a file in a folder that exists") from None

    def sections(self) -> dict[str, list[Row]]:
        settings = [
            Row(key, ["" if value is None else as_text(key, value) for value in values])
            for key, values in self.settings.items()
        ]
        results = [row for row in self._result_rows() if any(row.cells)]
        return {"settings that differ": settings, "results": results}

    def describe_code(self) -> str:
        if not (files := self.changed_files):
            return "the code is the same"
        more = f" and {len(files) - _MAX_FILES_SHOWN} more" if files[_MAX_FILES_SHOWN:] else ""
        return f"the code differs: {', '.join(files[:_MAX_FILES_SHOWN])}{more}"

    def _result_rows(self) -> Iterator[Row]:
        yield Row("status", [run.status for run in self.runs])
        yield Row("tags", [", ".join(run.tags) for run in self.runs])
        yield Row("steps", [f"{run.steps:,}" if run.steps else "" for run in self.runs])
        metrics = [run.all_metrics for run in self.runs]
        names = dict.fromkeys(name for each in metrics for name in each)
        for name in sorted(names, key=lambda name: name.startswith("best.")):
            yield Row(name, [format_number(each[name]) if name in each else "" for each in metrics])
        figures = [_speed_and_memory(history) for history in self._histories]
        for label, key in ("examples/s", "examples_per_second"), ("steps/s", "steps_per_second"):
            yield Row(label, [format_number(each[key]) if each[key] else "" for each in figures])
        peaks = [each["peak_bytes"] for each in figures]
        yield Row("peak memory", [format_size(peak) if peak else "" for peak in peaks])


def compare(*runs: str | os.PathLike[str]) -> Comparison:
    """Compare run folders, or runs under runs/ by name, as `dlctl compare` does."""
    folders = {folder.path: folder for folder in map(RunFolder.find, runs)}
    if len(folders) < 2:
        raise SpecError("a comparison needs two different runs or more", "`dlctl runs` lists them")
    return Comparison(list(folders.values()))


def _differences(mappings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for each in mappings for key in each)
    values = {key: [each.get(key) for each in mappings] for key in keys}
    return {key: each for key, each in values.items() if each.count(each[0]) < len(each)}


def _speed_and_memory(history: RunHistory) -> dict[str, float | None]:
    state = history.state
    seconds, peaks = state.training_seconds, (t.peak_bytes or 0 for t in state.tasks.values())
    return {
        "examples_per_second": (state.trained_examples / seconds or None) if seconds else None,
        "steps_per_second": state.steps_per_second if state.script else None,
        "peak_bytes": max(peaks, default=0) or None,
    }
