"""How `--vary` is read, and how its values reach a script."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl.errors import SpecError
from dlctl.sweeps.grid import check_script_flags, combinations, script_arguments

values = st.recursive(
    st.integers() | st.text("ab,[] ", min_size=1), lambda inner: st.lists(inner, max_size=3)
)


@given(st.lists(values.map(json.dumps), min_size=1, max_size=5, unique=True))
def test_commas_within_a_value_do_not_split_it(texts):
    assert [each["a.b"] for each in combinations([f"a.b={','.join(texts)}"])] == texts


def test_every_combination_comes_once():
    found = combinations({"a": [1, 2, 1], "b": ["x", None]})
    assert [tuple(each.values()) for each in found] == [
        ("1", "x"),
        ("1", "null"),
        ("2", "x"),
        ("2", "null"),
    ]


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ([], "needs --vary"),
        (["lr"], "not KEY=V1,V2"),
        (["lr=1,,2"], "a value is empty"),
        (["lr=1", "lr=2"], "given twice"),
        (["cluster.jobs.worker=a,b"], "one cluster"),
        ([f"k{n}=0,1,2,3,4,5,6,7,8,9" for n in range(30)], "may have 256"),
    ],
)
def test_a_wrong_grid_is_refused(vary, words):
    with pytest.raises(SpecError, match=words):
        combinations(vary)


def test_values_become_a_scripts_arguments():
    combination = {"lr": "-1e-3", "-b": "'a,b'", "depth": "2", "recovery.max_restarts": "1"}
    assert script_arguments(["model.depth={depth}"], combination) == [
        "model.depth=2",
        "--lr=-1e-3",
        "-b",
        "a,b",
    ]


@pytest.mark.parametrize(
    ("more", "is_refused"), [("", True), ("add_more(p)", False), ("p.add_argument(name)", False)]
)
def test_a_flag_is_refused_only_if_the_script_cannot_have_it(tmp_path, more, is_refused):
    lines = ["p = argparse.ArgumentParser()", "p.add_argument('--rate')", more, "p.parse_args()"]
    (script := tmp_path / "a.py").write_text("\n".join(lines))
    check_script_flags(script, [], ["rate"])
    if is_refused:
        with pytest.raises(SpecError, match=r"(?s)no --rates.*did you mean rate"):
            check_script_flags(script, [], ["rates"])
    else:
        check_script_flags(script, [], ["rates"])


def test_a_tuple_is_one_value():
    assert combinations(["y=(1,2),(3,4)"]) == [{"y": "(1,2)"}, {"y": "(3,4)"}]
