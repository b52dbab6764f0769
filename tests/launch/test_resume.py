"""Loading a run for `--resume`, and the copy that `--run-dir` makes of it."""

import os
import shutil

import pytest

from dlctl.errors import SpecError
from dlctl.launch.resume import load_resumed
from tests.support import ROOT


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/records/format-1", tmp_path / "run")


def test_removing_a_copy_keeps_what_its_links_point_to(run, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (scratch / "weights").touch()
    (run / "linked").symlink_to(scratch)
    _, previous = load_resumed(run, False, flags=[])
    previous.remove_copy(previous.folder_for(tmp_path / "copy"))
    assert not (tmp_path / "copy").exists()
    assert os.listdir(scratch) == ["weights"]


def test_a_refused_change_quotes_the_old_value_as_it_was_written(run):
    (run / "run.yaml").write_text(
        "name: tuned\n"
        "model: {pretrained: org/model, task: sequence-classification, labels: [Bad, Good]}\n"
        "data: {train: reviews.csv}\n"
    )
    (run / "code/reviews.csv").touch()
    with pytest.raises(SpecError, match=r"cannot change from \['Bad', 'Good'\]"):
        load_resumed(run, False, flags=[], overrides=["model.labels=[bad, good]"])
