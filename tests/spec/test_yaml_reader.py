"""The bounded YAML reader against ruamel.yaml's own loader, with both of its parsers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl import ClusterConfig, SpecError
from dlctl.spec.limits import SizeCounter
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.parse.yaml_io import dump_yaml, load_yaml
from dlctl.spec.parse.yaml_reader import LONG_TEXT, parse_yaml
from tests.support import ROOT

TEXTS = [
    "[1e-3, 1_000, 010, 0o17, 0x1F, -.inf, +1, no, on, True, ~, '', 2024-01-02, 1:30, '1', ! 2]",
    "%YAML 1.1\n---\n[no, 010, 1:30]",
    "[gpu:2222, cuda:0, ada@gpu*8, 'fd00::1', fd00::1, http://a/b?c]",
    "[!!str 1, !!float 1, !!int '2', !!binary aGk=, !!omap [a: 1], !!pairs [a: 1], !!map {}]",
    "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {z: 3, <<: [*a, *b]}\nd: {<<: *b, 1: *a}",
    "text: |\n  ```\n  one\nfolded: >-\n  a\n  b\nempty:\n",
    *(path.read_text() for path in sorted(ROOT.glob("cluster-specs/*.yaml"))),
]


@pytest.mark.parametrize("is_long", [False, True])
def test_values_and_their_order_are_those_of_the_librarys_loader(is_long):
    for text in TEXTS:
        ours, theirs = parse_yaml(text, "x", is_long=is_long), load_yaml(text)
        assert repr(SizeCounter().copy(ours, "x")) == repr(SizeCounter().copy(theirs, "x"))


def test_a_long_file_may_use_syntax_that_libyaml_lacks():
    assert parse_yaml(f"{'#' * LONG_TEXT}\nworker: [a, ::1]", "x") == {"worker": ["a", "::1"]}


@given(st.dictionaries(st.text() | st.integers(), st.lists(st.text() | st.floats(allow_nan=False))))
def test_libyaml_reads_a_stored_file_as_the_library_does(value):
    text = dump_yaml(value)
    assert parse_yaml(text, "x", is_long=True) == load_yaml(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("jobs:\n  worker: [a]\n  worker: [b]", ":4: worker is given twice"),
        ("jobs:\n\tworker: [a]", "(?s):3: not valid YAML.*not tabs"),
        ("jobs:\n  worker:\n  - a:0", r":4: jobs.worker\[0\]: port 0"),
        ("jobs: {worker: [a]}\n---\njobs: {}", ":3: .* a second document"),
        ("jobs: !include jobs.yaml", ":2: .* the tag !include"),
    ],
)
@pytest.mark.parametrize("padding", [1, LONG_TEXT])
def test_a_mistake_has_its_line_in_a_short_and_a_long_file(tmp_path, text, words, padding):
    (tmp_path / "c.yaml").write_text(f"{'#' * padding}\n{text}")
    with pytest.raises(SpecError, match=words):
        ClusterConfig.load(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "jobs: {worker: [a]}"),
        ("c.json", '{"cluster": {"worker": ["a:1"]}}'),
        ("c.toml", 'worker = ["a"]'),
        ("c.pbtxt", 'job { name: "worker" tasks { value: "a:1" } }'),
        ("hostfile", "a slots=2"),
        ("hostfile", "a"),
    ],
)
@pytest.mark.parametrize(
    ("form", "line"),
    [("```yaml\n{}\n```\n", 1), ("Try this:\n\n~~~\n{}\n~~~", 3), ("{}\n```\n", 2)],
)
def test_a_markdown_fence_is_named(tmp_path, name, text, form, line):
    (tmp_path / name).write_text(form.format(text))
    with pytest.raises(SpecError, match=f"{name}:{line}: ... is a Markdown code fence"):
        ClusterConfig.load(tmp_path / name)


def test_a_fence_around_a_run_file_is_named_and_one_in_a_value_is_kept(project):
    text = "model:\n  factory: nets.py:mlp\n  args:\n    prompt: |\n      ```\n"
    (project / "run.yaml").write_text(text)
    assert load_run_file(project / "run.yaml").config.model.args == {"prompt": "```\n"}
    (project / "run.yaml").write_text(f"```\n{text}```")
    with pytest.raises(SpecError, match="yaml:1: ``` is a Markdown code fence"):
        load_run_file(project / "run.yaml")
