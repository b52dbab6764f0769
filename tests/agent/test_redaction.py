from hypothesis import given
from hypothesis import strategies as st

from dlctl.agent.redaction import Redactor

SECRET = "hf_SECRETabcdefghij"


@given(st.integers(0, 40), st.integers(0, 40))
def test_no_six_characters_of_a_secret_are_left_wherever_a_line_is_cut(start, stop):
    mask = Redactor()
    mask.add_secrets([SECRET, "1"])
    line = f"token 1 is {SECRET} today"
    for shown in mask([line[start:], line[:stop]]):
        assert not any(SECRET[n : n + 6] in shown for n in range(len(SECRET) - 5))
    assert mask(line) == "token 1 is *** today"
