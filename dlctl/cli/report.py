"""The `dlctl report` command, which writes a run's HTML report."""

from __future__ import annotations

from dlctl.cli.options import JsonOption, RunArgument
from dlctl.cli.render.console import make_console, plain, print_json
from dlctl.errors import DlctlError
from dlctl.records.paths import display_path


def report(run: RunArgument, json: JsonOption = False) -> None:
    """Write a run's report as one offline HTML page.

    RUN is a run folder, its name, or `latest`. The page shows the run's curves, timeline, memory
    and faults.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.launch.detached.status import with_results
    from dlctl.records.folder import RunFolder
    from dlctl.views.run_report import write_report

    try:
        page, *trace = write_report(with_results(RunFolder.find(run), make_connector()))
    except OSError as error:
        hint = "check the space and permissions there"
        raise DlctlError(f"cannot use {error.filename}: {error.strerror}", hint) from None
    lines = [f"wrote {display_path(page)}"]
    lines += [f"wrote {display_path(path)}, which Perfetto and Chrome open" for path in trace]
    lines += [] if trace else ["train with --set stats=true to get a trace of each step too"]
    make_console(stderr=json).print(plain("\n".join(lines)), soft_wrap=True)
    if json:
        print_json({"report": str(page), "trace": str(trace[0]) if trace else None})
