"""Tests of the framing on a channel."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl.protocol.frames import BrokenFrame, encode_frame, read_frame

frames = st.lists(st.tuples(st.dictionaries(st.text(), st.text() | st.integers()), st.binary()))


@given(frames, st.integers(1, 9))
def test_frames_survive_any_splitting(sent, most):
    stream = io.BytesIO(b"".join(encode_frame(*frame) for frame in sent))
    assert [read_frame(lambda n: stream.read(min(n, most))) for _ in sent] == sent
    with pytest.raises(EOFError):
        read_frame(stream.read)


@pytest.mark.parametrize("junk", [b"Welcome to Ubuntu\n", b"\0\0\0\2\0\0\0\0[]"])
def test_other_bytes_are_not_taken_for_a_frame(junk):
    with pytest.raises(BrokenFrame):
        read_frame(io.BytesIO(junk).read)
