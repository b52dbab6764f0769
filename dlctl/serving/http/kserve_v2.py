"""Reads and checks an inference request, and writes its reply. It knows nothing of sockets."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from dlctl.protocol.frames import JsonObject
from dlctl.serving.http.datatypes import DATATYPES, json_of, tensor_from_binary, tensor_from_json
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.incremental import Steps
from dlctl.serving.http.inputs import ModelInput
from dlctl.serving.http.json_body import (
    SMALL_JSON_BYTES,
    NumberArray,
    parse_large_object,
    parse_object,
)
from dlctl.serving.tensors import ModelOutput, RawTensor, RawTensors
from dlctl.spec.run.example import TEXT

JSON_LENGTH = "Inference-Header-Content-Length"
_TEXT_BYTES, _VALUES_AT_ONCE = 20, 20_000
_DECODED = " once its numbers are decoded"


class InferRequest(NamedTuple):
    inputs: RawTensors
    wanted: dict[str, bool]
    """Outputs, each with whether it is to be binary."""
    id: Any

    @property
    def rows(self) -> int:
        return next(iter(self.inputs.values())).shape[0]


class KServeCodec:
    """The requests and replies of one model, whose inputs and outputs `signature` gives."""

    def __init__(self, name: str, signature: JsonObject) -> None:
        self._name, self._has_rows = name, signature["has_rows"]
        self._inputs = {each.name: each for each in map(ModelInput, signature["inputs"])}
        self._varying = [each for each in self._inputs.values() if each.varies]
        self._outputs = {each["key"]: each for each in signature["outputs"]}
        self._values_in_a_row = sum(math.prod(each["most"]) for each in signature["inputs"]) or 1
        self._bytes_for_a_row = {
            name: [
                math.prod(each["most"]) * size
                for size in (_TEXT_BYTES, DATATYPES[each["dtype"]].size)
            ]
            for name, each in self._outputs.items()
        }

    def metadata(self, version: int) -> JsonObject:
        def listed(name: str, facts: JsonObject) -> JsonObject:
            return {
                "name": name,
                "datatype": DATATYPES[facts["dtype"]].name,
                "shape": facts["shape"],
            }

        return {
            "name": self._name,
            "versions": [str(version)],
            "platform": "pytorch",
            "inputs": [listed(name, each.facts) for name, each in self._inputs.items()],
            "outputs": [listed(name, each) for name, each in self._outputs.items()],
        }

    def config(self, batch_limit: int) -> JsonObject:
        """Describe the model as Triton's ModelConfig does. With batching, `dims` has no rows."""

        def listed(entry: JsonObject) -> JsonObject:
            kind = entry["datatype"].replace("BYTES", "STRING")
            dims = entry["shape"][1:] if self._has_rows else entry["shape"]
            return {"name": entry["name"], "data_type": f"TYPE_{kind}", "dims": dims}

        metadata = self.metadata(0)
        return {
            "name": self._name,
            "platform": metadata["platform"],
            "backend": "pytorch",
            "max_batch_size": batch_limit if self._has_rows else 0,
            "input": list(map(listed, metadata["inputs"])),
            "output": list(map(listed, metadata["outputs"])),
        }

    def example(self) -> JsonObject:
        """A request that the model is known to answer."""
        entries = []
        for name, each in self._inputs.items():
            shape = each.facts["sample"]
            data = [each.sample_value] * math.prod(shape)
            entries.append(
                {"name": name, "shape": shape, "datatype": each.datatype.name, "data": data}
            )
        return {"inputs": entries}

    def example_inputs(self) -> RawTensors:
        return {own.key: own.sample(tuple(own.facts["sample"])) for own in self._inputs.values()}

    def example_with_lengths_of(self, inputs: RawTensors) -> RawTensors | None:
        """Return one row of the example at these lengths, or None if no length varies."""
        if not self._varying:
            return None
        return {
            own.key: own.sample((1, *inputs[own.key].shape[1:])) for own in self._inputs.values()
        }

    def stretch(self, inputs: RawTensors) -> float:
        """Return how many times larger a row is than the largest that `example` describes."""
        most = 1.0
        for own in self._varying:
            most = max(
                most, math.prod(inputs[own.key].shape[1:]) / (math.prod(own.facts["most"]) or 1)
            )
        return most

    def describe_lengths(self, inputs: RawTensors) -> str:
        return ", ".join(
            f"{own.name} has shape {list(inputs[own.key].shape)} "
            f"({[-1, *own.facts['most'][1:]]} is known to work)"
            for own in self._varying
        )

    def read(
        self, body: bytearray, json_length: str | None, make_room: Callable[[int, str, int], None]
    ) -> Steps[InferRequest]:
        """Decode a request. `make_room` is told the size of its tensors, and may refuse it."""
        end = len(body) if json_length is None else _length(json_length, len(body))
        if end > SMALL_JSON_BYTES:
            document = yield from parse_large_object(body, end)
        else:
            document = parse_object(body if json_length is None else body[:end])
        found: RawTensors = {}
        decoded = 0
        for entry in _objects(document, "inputs"):
            name = entry.get("name")
            if not (own := self._inputs.get(name) if type(name) is str else None):
                raise HTTPError(
                    f"{short_repr(name)} is not an input; expected {', '.join(self._inputs)}"
                )
            if own.key in found:
                raise HTTPError(f"{name} is given twice")
            shape, datatype, data = own.check(entry), own.datatype, entry.get("data")
            if (
                "parameters" in entry
                and (size := _parameter(entry, "binary_data_size")) is not None
            ):
                tensor = tensor_from_binary(own.name, datatype, shape, size, memoryview(body)[end:])
                end += size
            elif type(data) is NumberArray and datatype.dtype != TEXT:
                make_room(decoded + math.prod(shape) * datatype.size, _DECODED, len(body))
                values = yield from data.decode(own.name, datatype, shape)
                tensor = RawTensor(datatype.dtype, tuple(shape), values)
            else:
                tensor = tensor_from_json(own.name, datatype, shape, data)
            found[own.key] = tensor
            decoded += sum(map(len, tensor.texts)) if tensor.texts else len(tensor.data)
        if end > len(body):
            raise HTTPError(f"the body lacks {end - len(body)} bytes of its binary inputs")
        if end != len(body):
            raise HTTPError(f"the body has {len(body) - end} bytes that belong to no input")
        if not isinstance(request_id := document.get("id"), str | int | None):
            raise HTTPError(f"id is {short_repr(request_id)}; expected text")
        # Binary tensors keep the whole body in memory.
        make_room(decoded, _DECODED, 0 if json_length is None else max(0, len(body) - decoded))
        return InferRequest(self._in_order(found), self._wanted(document), request_id)

    def reply_bytes(self, request: InferRequest) -> float:
        """About how many, if outputs grow as inputs do."""
        scale = sum([each.size for each in request.inputs.values()]) / self._values_in_a_row
        sizes = self._bytes_for_a_row
        row = sum([sizes[name][is_binary] for name, is_binary in request.wanted.items()])
        return scale * row + (len(request.id) if type(request.id) is str else 0)

    async def write(self, request: InferRequest, answer: ModelOutput) -> tuple[bytes, int | None]:
        """The body, and its JSON's length if tensors follow that."""
        entries, blobs = [], []
        for name, is_binary in request.wanted.items():
            if (tensor := answer.outputs.get(name)) is None:
                raise HTTPError(f"the model gave no {name} for this request", 500)
            entry: JsonObject = {"name": name, "datatype": DATATYPES[tensor.dtype].name}
            entry["shape"] = tensor.shape
            if is_binary:
                blobs.append(tensor.to_bytes())
                entry["parameters"] = {"binary_data_size": len(blobs[-1])}
            elif tensor.size <= _VALUES_AT_ONCE:
                entry["data"] = orjson.Fragment(json_of(name, tensor))
            else:
                entry["data"] = orjson.Fragment(await _text_in_pieces(name, tensor))
            entries.append(entry)
        reply: JsonObject = {
            "model_name": self._name,
            "model_version": str(answer.version),
            "outputs": entries,
        }
        if request.id is not None:
            reply["id"] = orjson.Fragment(as_json(request.id))
        text = orjson.dumps(reply)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _in_order(self, found: RawTensors) -> RawTensors:
        if len(found) == len(self._inputs) == 1:
            return found
        if missing := [name for name, own in self._inputs.items() if own.key not in found]:
            raise HTTPError(f"{missing[0]} is missing; expected {', '.join(self._inputs)}")
        rows = {name: found[own.key].shape[0] for name, own in self._inputs.items()}
        if len(set(rows.values())) > 1:
            counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
            raise HTTPError(f"all inputs need the same count of rows: {counts}")
        return {own.key: found[own.key] for own in self._inputs.values()}

    def _wanted(self, document: JsonObject) -> dict[str, bool]:
        all_binary = "parameters" in document and bool(_parameter(document, "binary_data_output"))
        if not document.get("outputs"):
            return dict.fromkeys(self._outputs, all_binary)
        wanted = {}
        for entry in _objects(document, "outputs"):
            if type(name := entry.get("name")) is not str or name not in self._outputs:
                raise HTTPError(
                    f"{short_repr(name)} is not an output; expected {', '.join(self._outputs)}"
                )
            for extension in ("classification", "shared_memory_region"):
                if _parameter(entry, extension):
                    raise HTTPError(f"{name} asks for {extension}, which is not supported")
            own = _parameter(entry, "binary_data")
            wanted[name] = all_binary if own is None else bool(own)
        return wanted


def as_json(document: Any) -> bytes:
    try:
        return orjson.dumps(document)
    except TypeError:  # a lone surrogate, or a very large number
        return json.dumps(document, separators=(",", ":")).encode()


async def _text_in_pieces(name: str, tensor: RawTensor) -> bytes:
    """Other requests get their turns meanwhile."""
    flat, pieces = tensor._replace(shape=(tensor.size,)), []
    for start in range(0, tensor.size, _VALUES_AT_ONCE):
        pieces += [b",", json_of(name, flat.rows(start, start + _VALUES_AT_ONCE))[1:-1]]
        await asyncio.sleep(0)
    return b"".join([b"[", *pieces[1:], b"]"])


def _length(header: str, most: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= most):
        raise HTTPError(f"{JSON_LENGTH} is {short_repr(header)}, and the body has {most} bytes")
    return int(header)


def _objects(document: JsonObject, key: str) -> list[JsonObject]:
    entries = document.get(key)
    if type(entries) is not list or any(type(entry) is not dict for entry in entries):
        raise HTTPError(
            f"`{key}` is {short_repr(entries)}; expected a list of objects, each with a name"
        )
    return entries


def _parameter(holder: JsonObject, key: str) -> Any:
    if type(parameters := holder.get("parameters") or {}) is not dict:
        raise HTTPError(f"`parameters` is {short_repr(parameters)}; expected an object")
    return parameters.get(key)
