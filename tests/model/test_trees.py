"""Nested batches keep their container types when their tensors are changed or moved."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from dlctl.model.batches import map_tensors, tensors_in, to_device
from dlctl.model.trees import iter_leaves, map_leaves

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "first second")


class PairSubclass(Pair):
    pass


class ListSubclass(list):
    pass


class MovesItself(list):
    def to(self, device):
        return f"moved to {device}"


@dataclasses.dataclass(frozen=True)
class Fields:
    first: object
    second: object


CONTAINERS = {
    "list": lambda a, b: [a, None, "text", b],
    "list subclass": lambda a, b: ListSubclass([a, b]),
    "dict": lambda a, b: {"z": a, "a": (b,)},
    "ordered dict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "default dict": lambda a, b: collections.defaultdict(list, z=a, a=[b]),
    "deque": lambda a, b: collections.deque([a, b], 5),
    "named tuple": Pair,
    "named tuple subclass": PairSubclass,
    "BatchEncoding": lambda a, b: BatchEncoding({"input_ids": a, "labels": b}),
    "ModelOutput": lambda a, b: CausalLMOutput(loss=a, logits=b),
    "nested subclasses": lambda a, b: [BatchEncoding({"pair": Pair(ListSubclass([a]), {1: b})})],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_keep_their_type_and_order_and_the_original_is_unchanged(name):
    make, (one, two, three) = CONTAINERS[name], torch.tensor([1, 2, 3])
    original = make(one, two)
    changed = map_tensors(original, lambda tensor: tensor + 1)
    assert (type(changed), repr(changed)) == (type(original), repr(make(two, three)))
    assert [each.is_meta for each in tensors_in(to_device(original, META))] == [True, True]
    assert [each.item() for each in tensors_in(original)] == [1, 2]


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert map_tensors(state, torch.clone)._metadata == state._metadata


def test_a_mapping_becomes_a_dict_if_it_is_read_only_or_on_request():
    assert map_leaves(types.MappingProxyType({"a": 1}), str) == {"a": "1"}
    [changed] = map_leaves([BatchEncoding({"a": 1})], str, plain_dicts=True)
    assert (type(changed), changed) == (dict, {"a": "1"})


def test_is_leaf_stops_the_walk_at_built_in_types_and_subclasses():
    value = {"a": [1, 2], "b": (ListSubclass([3]), 4)}
    assert list(iter_leaves(value, lambda node: isinstance(node, list))) == [[1, 2], [3], 4]


def test_to_device_opens_dataclasses_and_lets_an_object_move_itself():
    tensor = torch.ones(2)
    batch = [Fields({"a": tensor}, MovesItself([tensor])), pack_sequence([tensor])]
    fields, packed = to_device(batch, META)
    assert (fields.first["a"].is_meta, fields.second) == (True, "moved to meta")
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu) == (True, True)
    assert list(tensors_in(batch[0])) == []
