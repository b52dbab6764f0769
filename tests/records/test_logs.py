"""Logs are read in pieces."""

from dlctl.records.folder import RunFolder
from dlctl.records.logs import LogReader


def test_an_endless_line_comes_in_pieces_and_a_growing_log_starves_no_other(tmp_path):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    folder.log("worker:0").write_text("€" * 2_000_000)
    folder.log("worker:1").write_text("short\n")
    pieces = [text for _, text in LogReader(folder, "worker:0")]
    assert ("".join(pieces) == "€" * 2_000_000, max(map(len, pieces)) < 400_000) == (True, True)
    tasks = []
    for task, _ in LogReader(folder):
        tasks.append(task)
        assert len(tasks) < 20
        with folder.log("worker:0").open("a") as log:
            log.write("more\n" * 300_000)
    assert tasks[-1] == "worker:1"
