"""A surviving host's checkpoints are left out if a lost host took a part of them with it."""

import pytest

from dlctl.launch.jobs.output_copies import incomplete_checkpoints
from dlctl.protocol.file_tree import parents_of


def tree(text):
    return {name for file in text.split() for name in [*parents_of(file), file]}


@pytest.mark.parametrize(
    ("survivor", "copy", "lost_ranks_first", "left_out"),
    [
        ("o/ck-9/rng_1 o/ck-10/rng_1", "o/ck-9/model o/ck-9/rng_0", True, "o/ck-10"),
        ("o/ck-9/__1_0 o/ck-10/__1_0", "o/ck-9/__0_0 o/ck-9/.metadata", True, "o/ck-10"),
        ("o/ck/__1_0", "o/ck/__0_0", True, ""),
        ("o/ck-10/rng_1", "", True, "o/ck-10"),
        ("o/ck-9/__0 o/ck-10/__0", "o/ck-9/__1", False, "o/ck-10"),
        ("o/s9-rank1.pt o/s10-rank1.pt", "o/s9-rank0.pt", True, "o/s10-rank1.pt"),
        ("o/ck-10/model", "", False, ""),  # only rank 0 saves
        ("o/ck-10/model", "o/ck-9/rng_1", False, ""),  # the one before has been deleted
        ("o/ck-9/model o/ck-10/model", "o/ck-9/model", True, ""),  # every host saves it all
        ("o/rank1/state o/log-7.txt", "o/rank0/state o/log-6.txt", True, ""),
    ],
)
def test_incomplete_checkpoints(survivor, copy, lost_ranks_first, left_out):
    names = tree(survivor)
    assert incomplete_checkpoints(names, names, tree(copy), lost_ranks_first) == set(
        left_out.split()
    )
