"""Tests that secrets are redacted from output and from the agent's log."""

import logging

from hypothesis import given
from hypothesis import strategies as st

from dlctl.agent.log_buffer import MAX_LINE_LENGTH, MAX_LINES, LogBuffer
from dlctl.agent.redaction import Redactor

SECRET = "hf_SECRETabcdefghij"


@given(st.integers(0, 40), st.integers(0, 40))
def test_no_six_characters_of_a_secret_are_left_wherever_a_line_is_cut(start, stop):
    redactor = Redactor()
    redactor.add_secrets([SECRET, "1"])
    line = f"token 1 is {SECRET} today"
    for shown in redactor([line[start:], line[:stop]]):
        assert not any(SECRET[n : n + 6] in shown for n in range(len(SECRET) - 5))
    assert redactor(line) == "token 1 is *** today"


def test_the_log_buffer_keeps_only_the_newest_lines_and_cuts_long_ones():
    redactor = Redactor()
    redactor.add_secrets([SECRET])
    buffer = LogBuffer(redactor)
    for text in [*map(str, range(MAX_LINES)), "x" * (MAX_LINE_LENGTH - 10) + SECRET * 9]:
        buffer.handle(logging.makeLogRecord({"msg": text}))
    lines = [line["text"] for line in buffer.drain()]
    assert (len(lines), lines[0], lines[-1].lstrip("x")) == (MAX_LINES, "1", "*" * 10)
    assert buffer.drain() == []
