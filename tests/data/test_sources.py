"""Packed values, exported shards and the user's shard files are read back exactly."""

import collections
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from dlctl.data.sources.exported import ExportedDataset, write_shards
from dlctl.data.sources.shards import ShardDataset
from dlctl.errors import SettingError
from dlctl.model.packing import pack, unpack
from dlctl.spec.run.data import ShardFiles

leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
serializable_values = st.recursive(
    leaves | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner),
    max_leaves=8,
)


@given(serializable_values)
def test_unpack_returns_what_was_packed(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_packing_tensors_arrays_and_unusual_containers():
    grid = torch.arange(12.0).view(3, 4)
    value = [
        *(grid.t(), grid[1, 1], grid.bfloat16(), grid > 3, grid[:0], grid.to_sparse()),
        *(np.arange(3, dtype=">i2"), np.float32(2), math.nan, {1, 2}),
        *(collections.Counter("aab"), collections.deque([1], 5)),
    ]
    copy = unpack(pack(value))
    value[6] = value[6].astype("=i2")
    assert repr(copy) == repr(value)


def test_exported_examples_span_shards_and_always_give_the_same_bytes(tmp_path):
    examples = [{"text": "é" * n, "ids": torch.arange(n, dtype=torch.int8)} for n in range(40)]
    for name in "ab":
        assert write_shards(examples, tmp_path / name, 500) == 40
    first, second = ([p.read_bytes() for p in sorted((tmp_path / n).iterdir())] for n in "ab")
    assert first == second and len(first) > 5
    exported = ExportedDataset(tmp_path / "a")
    assert repr([exported[index] for index in range(len(exported))]) == repr(examples)


def shards(pattern, named=False, **settings):
    return ShardDataset(ShardFiles(paths=str(pattern), **settings), ("data", "train"), named=named)


def test_shards_of_every_form(tmp_path):
    x, y = np.arange(48, dtype="f4").reshape(8, 2, 3), np.arange(8)
    np.savez(tmp_path / "0.npz", x=x[:2], y=y[:2])
    np.savez_compressed(tmp_path / "1.npz", x=x[2:4], y=y[2:4])
    np.savez(tmp_path / "2.npz", x=np.asfortranarray(x[4:6]), y=y[4:6].astype(">i8"))
    np.savez(tmp_path / "3.npz", x=x[:0], y=y[:0])
    save_file({"y": torch.tensor(y[6:]), "x": torch.tensor(x[6:])}, tmp_path / "4.safetensors")
    found = shards(tmp_path / "*")
    rows = [found[index] for index in range(len(found))]
    assert [torch.stack(part).tolist() for part in zip(*rows, strict=True)] == [
        x.tolist(),
        y.tolist(),
    ]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["labels", "pixels"], {}, (1, 0)),
        (["arr_10", "arr_9"], {"named": True}, (1, 0)),
        (["input_1", "target", "input_0"], {}, (2, 0, 1)),
        (["a", "b", "c"], {"keys": ["c", "a"]}, (2, 0)),
        (["input_ids", "labels"], {}, {"input_ids": 0, "labels": 1}),
        (["x", "y"], {"named": True}, {"x": 0, "y": 1}),
    ],
)
def test_names_decide_between_a_tuple_and_a_mapping(tmp_path, names, options, expected):
    np.savez(tmp_path / "a.npz", **{name: [number] for number, name in enumerate(names)})
    assert shards(tmp_path / "a.npz", **options)[0] == expected


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": [1, 2], "y": [1]}, "do not each have a row for every example"),
        ({"x": [1], "z": [1]}, "b.npz holds x"),
        ({"x": ["one"], "y": [1]}, "not numbers"),
        ({"x": [None], "y": [1]}, "holds object"),
        (None, "b.npz is not a complete safetensors or npz file"),
    ],
)
def test_a_wrong_shard_is_named(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", x=[1], y=[1])
    if arrays:
        np.savez(tmp_path / "b.npz", **arrays)
    else:
        (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(SettingError, match=words):
        shards(tmp_path / "*.npz")
