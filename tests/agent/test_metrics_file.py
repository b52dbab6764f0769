"""The file that DLCTL_METRICS names is read however a script writes it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlctl.agent.scripts.metrics_file import MetricsFile

LINES = b'{"step": 3, "loss": 0.5, "n": "t", "ok": true, "a": {"b": 2}}\n{"pr\xc3\xa9cision": 1}\n'
EXPECTED = [(3, {"loss": 0.5, "a/b": 2}), (7, {"précision": 1.0})]


def rows(events):
    return [(event["step"], event["values"]) for event in events]


@pytest.mark.parametrize(
    "data", [LINES, LINES.rstrip(), b"\xef\xbb\xbf" + LINES, LINES.replace(b"\n", b"\r\n\n")]
)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(cut=st.integers(0, len(LINES)))
def test_lines_may_arrive_in_pieces(tmp_path_factory, data, cut):
    file = MetricsFile(tmp_path_factory.mktemp("metrics") / "m")
    file.path.write_bytes(data[:cut])
    events = file.read(7)
    file.path.write_bytes(data)
    assert (rows(events + file.read_rest(7)), file.warnings()) == (EXPECTED, [])


def test_broken_lines_are_skipped_and_counted(tmp_path):
    file = MetricsFile(tmp_path / "m")
    broken = [
        b"{'loss': 1}",
        b"[1]",
        b"\xff",
        b"[" * 50_000,
        b" " * 99_999 + b"{}",
        b'{"a": 1' + b"0" * 400 + b"}",
    ]
    file.path.write_bytes(b"\n".join([b'{"a": 1}', *broken, b'{"a": 2, "step": NaN}']))
    assert rows(file.read_rest(None)) == [(1, {"a": 1}), (2, {"a": 2})]
    assert file.warnings()[0].startswith("skipped 6 lines that are not a JSON object, from line 2")


def test_a_file_that_is_written_anew_is_read_anew(tmp_path):
    file = MetricsFile(tmp_path / "m")
    for value in (1, 2):
        file.path.write_text(json.dumps({"a": value}) + "\n")
        assert rows(file.read(0)) == [(0, {"a": value})]


def test_a_last_line_without_a_newline_ends_when_the_file_is_written_anew(tmp_path):
    file, events = MetricsFile(tmp_path / "m"), []
    for value in (1, 2, 3):
        file.path.write_text(json.dumps({"a": value}))
        events += file.read(None)
    assert rows(events + file.read_rest(None)) == [(n, {"a": n}) for n in (1, 2, 3)]
    assert file.warnings() == []


def test_a_flood_is_thinned_and_keeps_each_last_value(tmp_path):
    file = MetricsFile(tmp_path / "m")
    lines = [{"rare": 1}, *({"loss": n, f"name{n}": n} for n in range(20_000))]
    file.path.write_text("\n".join(map(json.dumps, lines)))
    events = file.read_rest(0)
    merged = {name: value for event in events for name, value in event["values"].items()}
    assert (merged["rare"], merged["loss"], len(merged), len(events) < 60) == (1, 19_999, 500, True)
    assert "only the first 500 names" in file.warnings()[0]
