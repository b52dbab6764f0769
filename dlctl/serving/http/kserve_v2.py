"""Decodes requests and encodes replies in the Open Inference Protocol (KServe v2)."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from dlctl.protocol.frames import JsonObject
from dlctl.protocol.serving import ModelSignature
from dlctl.serving.http.datatypes import (
    DATATYPES,
    tensor_from_binary,
    tensor_from_json,
    tensor_to_json,
)
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.incremental_decoding import Steps
from dlctl.serving.http.inputs import ModelInput
from dlctl.serving.http.json_body import (
    SMALL_JSON_BYTES,
    NumberArray,
    parse_large_object,
    parse_object,
)
from dlctl.serving.tensors import ModelOutput, RawTensor, RawTensors, count_rows
from dlctl.spec.run.example import TEXT

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_JSON_BYTES_PER_VALUE = 20
"""An estimate of the length of a number in JSON."""
_VALUES_PER_PIECE = 20_000
_ID_TYPES = str | int | None
_DECODED = " once its numbers are decoded"


class InferRequest(NamedTuple):
    """A decoded and checked inference request."""

    inputs: RawTensors
    outputs: dict[str, bool]
    """The names of the requested outputs, each with whether to send it as binary."""
    id: Any

    @property
    def rows(self) -> int:
        return count_rows(self.inputs)


class KServeCodec:
    """Decodes the requests for one model, encodes its replies, and describes it to clients."""

    def __init__(self, name: str, signature: ModelSignature) -> None:
        self._name, self._has_rows = name, signature["has_rows"]
        self._inputs = {each.name: each for each in map(ModelInput, signature["inputs"])}
        self._varying_inputs = [each for each in self._inputs.values() if each.has_varying_length]
        self._outputs = {each["key"]: each for each in signature["outputs"]}
        self._input_values_per_row = (
            sum(math.prod(each["max_shape"]) for each in signature["inputs"]) or 1
        )
        self._output_bytes_per_row = {
            name: [
                math.prod(each["max_shape"]) * size
                for size in (_JSON_BYTES_PER_VALUE, DATATYPES[each["dtype"]].size)
            ]
            for name, each in self._outputs.items()
        }
        """The estimated size of one row of each output, as JSON and as binary."""

    def metadata(self, version: int) -> JsonObject:
        """Describe the model's inputs and outputs, as the model metadata route does."""
        return {
            "name": self._name,
            "versions": [str(version)],
            "platform": "pytorch",
            "inputs": [
                {"name": name, "datatype": each.datatype.name, "shape": each.shape}
                for name, each in self._inputs.items()
            ],
            "outputs": [
                {"name": name, "datatype": DATATYPES[each["dtype"]].name, "shape": each["shape"]}
                for name, each in self._outputs.items()
            ],
        }

    def config(self, batch_limit: int) -> JsonObject:
        """Describe the model as Triton's ModelConfig does. With batching, `dims` omits the rows."""

        def config_entry(entry: JsonObject) -> JsonObject:
            kind = entry["datatype"].replace("BYTES", "STRING")
            dims = entry["shape"][1:] if self._has_rows else entry["shape"]
            return {"name": entry["name"], "data_type": f"TYPE_{kind}", "dims": dims}

        metadata = self.metadata(0)
        return {
            "name": self._name,
            "platform": metadata["platform"],
            "backend": "pytorch",
            "max_batch_size": batch_limit if self._has_rows else 0,
            "input": list(map(config_entry, metadata["inputs"])),
            "output": list(map(config_entry, metadata["outputs"])),
        }

    def example(self) -> JsonObject:
        """Return the JSON of a request that the model is known to accept."""
        entries = []
        for name, each in self._inputs.items():
            shape = list(each.sample_shape)
            data = [each.sample_value] * math.prod(shape)
            entries.append(
                {"name": name, "shape": shape, "datatype": each.datatype.name, "data": data}
            )
        return {"inputs": entries}

    def example_inputs(self) -> RawTensors:
        """Return the tensors of the example request."""
        return {spec.key: spec.sample(spec.sample_shape) for spec in self._inputs.values()}

    def example_with_lengths_of(self, inputs: RawTensors) -> RawTensors | None:
        """Return one row of the example at these lengths, or None if no length varies."""
        if not self._varying_inputs:
            return None
        return {
            spec.key: spec.sample((1, *inputs[spec.key].shape[1:]))
            for spec in self._inputs.values()
        }

    def length_ratio(self, inputs: RawTensors) -> float:
        """Return how many times larger a row is than the largest that `example` describes."""
        ratio = 1.0
        for spec in self._varying_inputs:
            ratio = max(
                ratio, math.prod(inputs[spec.key].shape[1:]) / (math.prod(spec.max_shape) or 1)
            )
        return ratio

    def describe_lengths(self, inputs: RawTensors) -> str:
        return ", ".join(
            f"{spec.name} has shape {list(inputs[spec.key].shape)} "
            f"({[-1, *spec.max_shape[1:]]} is known to work)"
            for spec in self._varying_inputs
        )

    def decode_request(
        self, body: bytearray, json_length: str | None, reserve: Callable[[int, str, int], None]
    ) -> Steps[InferRequest]:
        """Decode a request. `reserve` is called with the decoded size, and may raise."""
        end = len(body) if json_length is None else _parse_json_length(json_length, len(body))
        if end > SMALL_JSON_BYTES:
            document = yield from parse_large_object(body, end)
        else:
            document = parse_object(body if json_length is None else body[:end])
        tensors: RawTensors = {}
        decoded = 0
        for entry in _objects(document, "inputs"):
            name = entry.get("name")
            if not (spec := self._inputs.get(name) if type(name) is str else None):
                raise HTTPError(
                    f"{short_repr(name)} is not an input; expected {', '.join(self._inputs)}"
                )
            if spec.key in tensors:
                raise HTTPError(f"{name} is given twice")
            shape, datatype, data = spec.check(entry), spec.datatype, entry.get("data")
            if (
                "parameters" in entry
                and (size := _parameter(entry, "binary_data_size")) is not None
            ):
                tensor = tensor_from_binary(
                    spec.name, datatype, shape, size, memoryview(body)[end:]
                )
                end += size
            elif type(data) is NumberArray and datatype.dtype != TEXT:
                reserve(decoded + math.prod(shape) * datatype.size, _DECODED, len(body))
                values = yield from data.decode(spec.name, datatype, shape)
                tensor = RawTensor(datatype.dtype, tuple(shape), values)
            else:
                tensor = tensor_from_json(spec.name, datatype, shape, data)
            tensors[spec.key] = tensor
            decoded += sum(map(len, tensor.texts)) if tensor.texts else len(tensor.data)
        if end > len(body):
            raise HTTPError(f"the body lacks {end - len(body)} bytes of its binary inputs")
        if end != len(body):
            raise HTTPError(f"the body has {len(body) - end} bytes that belong to no input")
        if not isinstance(request_id := document.get("id"), _ID_TYPES):
            raise HTTPError(f"id is {short_repr(request_id)}; expected text")
        # Binary tensors keep the whole body in memory.
        reserve(decoded, _DECODED, 0 if json_length is None else max(0, len(body) - decoded))
        return InferRequest(
            self._ordered_inputs(tensors), self._requested_outputs(document), request_id
        )

    def estimate_reply_bytes(self, request: InferRequest) -> float:
        """Estimate the size of the reply, assuming that outputs grow in proportion to inputs."""
        values = row_bytes = 0  # Loops are twice as fast here as `sum`.
        for tensor in request.inputs.values():
            values += math.prod(tensor.shape)
        for name, is_binary in request.outputs.items():
            row_bytes += self._output_bytes_per_row[name][is_binary]
        id_bytes = len(request.id) if type(request.id) is str else 0
        return values / self._input_values_per_row * row_bytes + id_bytes

    async def encode_reply(
        self, request: InferRequest, output: ModelOutput
    ) -> tuple[bytes, int | None]:
        """Return the reply's body, and the length of its JSON if binary tensors follow that."""
        entries, blobs = [], []
        for name, is_binary in request.outputs.items():
            if (tensor := output.tensors.get(name)) is None:
                raise HTTPError(f"the model gave no {name} for this request", 500)
            entry: JsonObject = {"name": name, "datatype": DATATYPES[tensor.dtype].name}
            entry["shape"] = tensor.shape
            if is_binary:
                blobs.append(tensor.to_bytes())
                entry["parameters"] = {"binary_data_size": len(blobs[-1])}
            elif tensor.size <= _VALUES_PER_PIECE:
                entry["data"] = orjson.Fragment(tensor_to_json(name, tensor))
            else:
                entry["data"] = orjson.Fragment(await _json_in_pieces(name, tensor))
            entries.append(entry)
        reply: JsonObject = {
            "model_name": self._name,
            "model_version": str(output.version),
            "outputs": entries,
        }
        if request.id is not None:
            reply["id"] = orjson.Fragment(dump_json(request.id))
        text = orjson.dumps(reply)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _ordered_inputs(self, tensors: RawTensors) -> RawTensors:
        """Check that all inputs are there with the same rows, and put them in the model's order."""
        if len(tensors) == len(self._inputs) == 1:
            return tensors
        if missing := [name for name, spec in self._inputs.items() if spec.key not in tensors]:
            raise HTTPError(f"{missing[0]} is missing; expected {', '.join(self._inputs)}")
        rows = {name: tensors[spec.key].shape[0] for name, spec in self._inputs.items()}
        if len(set(rows.values())) > 1:
            counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
            raise HTTPError(f"all inputs need the same count of rows: {counts}")
        return {spec.key: tensors[spec.key] for spec in self._inputs.values()}

    def _requested_outputs(self, document: JsonObject) -> dict[str, bool]:
        all_binary = "parameters" in document and bool(_parameter(document, "binary_data_output"))
        if not document.get("outputs"):
            return dict.fromkeys(self._outputs, all_binary)
        requested = {}
        for entry in _objects(document, "outputs"):
            if type(name := entry.get("name")) is not str or name not in self._outputs:
                raise HTTPError(
                    f"{short_repr(name)} is not an output; expected {', '.join(self._outputs)}"
                )
            for extension in ("classification", "shared_memory_region"):
                if _parameter(entry, extension):
                    raise HTTPError(f"{name} asks for {extension}, which is not supported")
            binary = _parameter(entry, "binary_data")
            requested[name] = all_binary if binary is None else bool(binary)
        return requested


def dump_json(document: Any) -> bytes:
    try:
        return orjson.dumps(document)
    except TypeError:  # a lone surrogate, or a very large number
        return json.dumps(document, separators=(",", ":")).encode()


async def _json_in_pieces(name: str, tensor: RawTensor) -> bytes:
    """Write a large tensor as a JSON list, and let other requests run between the pieces."""
    flat, pieces = tensor._replace(shape=(tensor.size,)), []
    for start in range(0, tensor.size, _VALUES_PER_PIECE):
        pieces += [b",", tensor_to_json(name, flat.rows(start, start + _VALUES_PER_PIECE))[1:-1]]
        await asyncio.sleep(0)
    return b"".join([b"[", *pieces[1:], b"]"])


def _parse_json_length(header: str, body_bytes: int) -> int:
    if not (
        header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= body_bytes
    ):
        raise HTTPError(
            f"{JSON_LENGTH_HEADER} is {short_repr(header)}, and the body has {body_bytes} bytes"
        )
    return int(header)


def _objects(document: JsonObject, key: str) -> list[JsonObject]:
    entries = document.get(key)
    if type(entries) is not list or not set(map(type, entries)) <= {dict}:
        raise HTTPError(
            f"`{key}` is {short_repr(entries)}; expected a list of objects, each with a name"
        )
    return entries


def _parameter(holder: JsonObject, key: str) -> Any:
    if type(parameters := holder.get("parameters") or {}) is not dict:
        raise HTTPError(f"`parameters` is {short_repr(parameters)}; expected an object")
    return parameters.get(key)
