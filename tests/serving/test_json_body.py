"""Tests the parser for large JSON bodies against the parser for small ones."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlctl.serving.http import json_body
from dlctl.serving.http.datatypes import DATATYPES, tensor_from_json
from dlctl.serving.http.errors import HTTPError
from dlctl.serving.http.incremental_decoding import run_to_completion

FP32 = DATATYPES["float32"]


def parse_in_pieces(text, shape):
    body = bytearray(text.encode())
    data = run_to_completion(json_body.parse_large_object(body, len(body)))["inputs"][0]["data"]
    if not isinstance(data, json_body.NumberArray):
        return tensor_from_json("x", FP32, shape, data).data
    return bytes(run_to_completion(data.decode("x", FP32, shape)))


def parse_at_once(text, shape):
    data = json_body.parse_object(text.encode())["inputs"][0]["data"]
    return tensor_from_json("x", FP32, shape, data).data


def outcome(parse, text, shape):
    try:
        return parse(text, shape)
    except HTTPError:
        return None


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    is_flat=st.booleans(),
    edits=st.lists(
        st.tuples(st.integers(0, 200), st.integers(0, 2), st.sampled_from([*"[],1 ", "", "NaN"])),
        max_size=3,
    ),
)
def test_both_parsers_accept_and_refuse_the_same_bodies(shape, is_flat, edits):
    values = np.arange(np.prod(shape))
    data = json.dumps((values if is_flat else values.reshape(shape)).tolist())
    for position, dropped, added in edits:
        position %= len(data)
        data = data[:position] + added + data[position + dropped :] or "0"
    text = '{"id": "\\"data\\": [1]", "inputs": [{"data": ' + data + ', "name": "x"}]}'
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_PIECE_BYTES", 16)
        found = outcome(parse_in_pieces, text, shape)
    assert found == outcome(parse_at_once, text, shape)
    assert edits or found == values.astype("<f4").tobytes()


def test_a_large_array_is_decoded_in_many_steps():
    body = bytearray(b'{"inputs": [{"data": [' + b"1," * 999_999 + b"1]}]}")
    data = run_to_completion(json_body.parse_large_object(body, len(body)))["inputs"][0]["data"]
    assert len(list(data.decode("x", FP32, [1_000_000]))) > 20


@pytest.mark.parametrize("item", [b"[],", b"{},", b'"",', b"0,", b'{"data":[]},', b"1" * 30])
def test_much_json_outside_the_tensors_is_refused_unparsed(item):
    body = bytearray(b'{"parameters": [' + item * 300_000 + b"this is not JSON")
    with pytest.raises(HTTPError, match="besides its tensors' numbers"):
        run_to_completion(json_body.parse_large_object(body, len(body)))
