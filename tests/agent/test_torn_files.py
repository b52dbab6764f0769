"""A checkpoint that was cut short is told from one that is whole."""

import os

import pytest
import torch
from safetensors.torch import save_file

from dlctl.agent.scripts.torn_files import find_torn
from dlctl.protocol.file_tree import scan


@pytest.mark.parametrize(("name", "save"), [("a.pt", torch.save), ("a.safetensors", save_file)])
def test_a_smaller_checkpoint_is_whole_and_one_that_lacks_a_byte_is_not(tmp_path, name, save):
    save({"w": torch.ones(9000)}, tmp_path / name)
    os.utime(tmp_path / name, (0, 0))
    before = scan(tmp_path)
    save({"w": torch.ones(9)}, tmp_path / name)
    assert find_torn(tmp_path, scan(tmp_path), before) is None
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 1)
    assert find_torn(tmp_path, scan(tmp_path), before) == name


def test_a_new_folder_is_compared_with_the_one_before(tmp_path):
    def write(name, size):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
        return find_torn(tmp_path, scan(tmp_path), before)

    before = {}
    write("ck-9/model", 100), write("ck-9/optimizer", 200)
    before = scan(tmp_path)
    assert write("ck-10/model", 100) == "ck-10"
    assert write("ck-10/optimizer", 20) == "ck-10/optimizer"
    assert write("ck-10/optimizer", 200) is None
