"""A stream that is cut at a stop string has the same text, however the engine divides it."""

import json

from hypothesis import given
from hypothesis import strategies as st

from dlctl.serving.generation.stop_strings import StopStrings


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_the_text_ends_before_the_stop_string(pieces, stop):
    choices = [{"text": piece} for piece in pieces] + [{"text": "", "finish_reason": "length"}]
    stops, sent = StopStrings([stop]), []
    for choice in choices:
        if not stops.has_stopped:
            event = stops.cut_events(b"data: " + json.dumps({"choices": [choice]}).encode())
            sent += json.loads(event.removeprefix(b"data: "))["choices"]
    expected, found, _ = "".join(pieces).partition(stop)
    assert "".join(each["text"] for each in sent) == expected
    assert sent[-1]["finish_reason"] == ("stop" if found else "length")
