"""This module writes a run's report.html and trace.json."""

from __future__ import annotations

from pathlib import Path

from dlctl.records.folder import RunFolder
from dlctl.views.history import RunHistory
from dlctl.views.run_page import run_page
from dlctl.views.trace import chrome_trace


def write_report(folder: RunFolder) -> list[Path]:
    """Write the page, and the trace if the run recorded spans. Return the paths."""
    history = RunHistory(folder)
    folder.report.write_text(run_page(history), "utf-8", errors="replace")
    if not any(history.spans.values()):
        return [folder.report]
    folder.trace.write_text(chrome_trace(history), "utf-8")
    return [folder.report, folder.trace]
