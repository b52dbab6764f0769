"""Reads and checks an inference request, and writes its reply. It knows nothing of sockets."""

from __future__ import annotations

import asyncio
import json
import math
import struct
from typing import Any, NamedTuple

import orjson

from dlctl.agent.frames import Message
from dlctl.serving.http.datatypes import DATATYPES, bytes_of, values_of
from dlctl.serving.http.refusal import Refusal, shown
from dlctl.serving.tensors import Answer, Bytes, RawTensor, Tensors

JSON_LENGTH = "Inference-Header-Content-Length"
_TEXT_BYTES, _VALUES_AT_ONCE = 20, 20_000


class Question(NamedTuple):
    inputs: Tensors
    wanted: dict[str, bool]
    """Outputs, each with whether it is to be binary."""
    id: Any


class _Input:
    def __init__(self, facts: Message) -> None:
        self.key: str = facts["key"]
        self.name = f"input_{self.key}" if self.key.isdigit() else self.key
        self.datatype = DATATYPES[facts["dtype"]]
        self.shape: list[int] = facts["shape"]
        self.facts = facts

    def check(self, entry: Message) -> list[int]:
        """Returns its shape."""
        name, shape, own = self.name, entry.get("shape"), self.shape
        if (given := entry.get("datatype")) != self.datatype.name:
            raise Refusal(f"{name} has datatype {shown(given)}; expected {self.datatype.name}")
        if type(shape) is not list or len(shape) != len(own):
            raise Refusal(f"{name} has shape {shown(shape)}; expected {own}, rows first")
        for axis, length in enumerate(shape):
            if type(length) is not int or (length < 1 if own[axis] < 0 else length != own[axis]):
                raise Refusal(f"{name} has shape {shown(shape)}; expected {own}, rows first")
            if axis and length > (most := self.facts["most"][axis]):
                raise Refusal(f"{name} has shape {shown(shape)}; axis {axis} may be {most} at most")
        return shape


class Protocol:
    def __init__(self, name: str, signature: Message) -> None:
        self._name = name
        self._inputs = {each.name: each for each in map(_Input, signature["inputs"])}
        self._outputs = {each["key"]: each for each in signature["outputs"]}
        self._values_in_a_row = sum(math.prod(each["most"]) for each in signature["inputs"]) or 1
        self._bytes_for_a_row = {
            name: [
                math.prod(each["most"]) * size
                for size in (_TEXT_BYTES, struct.calcsize(DATATYPES[each["dtype"]].code))
            ]
            for name, each in self._outputs.items()
        }

    def metadata(self, version: int) -> Message:
        def listed(name: str, facts: Message) -> Message:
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

    def example(self) -> Message:
        """A request that the model is known to answer."""
        entries = []
        for name, each in self._inputs.items():
            shape, fill = each.facts["sample"], each.facts["fill"]
            data = [bool(fill) if each.datatype.name == "BOOL" else fill] * math.prod(shape)
            entries.append(
                {"name": name, "shape": shape, "datatype": each.datatype.name, "data": data}
            )
        return {"inputs": entries}

    def read(self, body: bytes, json_length: str | None) -> Question:
        end = len(body) if json_length is None else _length(json_length, len(body))
        document = parse_object(body if json_length is None else body[:end])
        found: Tensors = {}
        for entry in _objects(document, "inputs"):
            name = entry.get("name")
            if not (own := self._inputs.get(name) if type(name) is str else None):
                raise Refusal(f"{shown(name)} is not an input; expected {', '.join(self._inputs)}")
            if own.key in found:
                raise Refusal(f"{name} is given twice")
            shape, datatype = own.check(entry), own.datatype
            data: Bytes
            if (
                "parameters" in entry
                and (size := _parameter(entry, "binary_data_size")) is not None
            ):
                needed = math.prod(shape) * struct.calcsize(f"<{datatype.code}")
                data, end = memoryview(body)[end : end + needed], end + needed
                if size != needed or len(data) != needed:
                    has = shown(size if size != needed else len(data))
                    raise Refusal(f"{name} has {has} bytes, and its shape {shape} needs {needed}")
            else:
                data = bytes_of(own.name, datatype, shape, entry.get("data"))
            found[own.key] = RawTensor(datatype.dtype, tuple(shape), data)
        if end != len(body):
            raise Refusal(f"the body has {len(body) - end} bytes that belong to no input")
        if not isinstance(request_id := document.get("id"), str | int | None):
            raise Refusal(f"id is {shown(request_id)}; expected text")
        return Question(self._in_order(found), self._wanted(document), request_id)

    def reply_bytes(self, request: Question) -> float:
        """About how many, if outputs grow as inputs do."""
        scale = sum([each.size for each in request.inputs.values()]) / self._values_in_a_row
        sizes = self._bytes_for_a_row
        return scale * sum([sizes[name][is_binary] for name, is_binary in request.wanted.items()])

    async def write(self, request: Question, answer: Answer) -> tuple[bytes, int | None]:
        """The body, and its JSON's length if tensors follow that."""
        entries, blobs = [], []
        for name, is_binary in request.wanted.items():
            if (tensor := answer.outputs.get(name)) is None:
                raise Refusal(f"the model gave no {name} for this request", 500)
            entry: Message = {"name": name, "datatype": DATATYPES[tensor.dtype].name}
            entry["shape"] = tensor.shape
            if is_binary:
                entry["parameters"] = {"binary_data_size": len(tensor.data)}
                blobs.append(tensor.data)
            elif tensor.size <= _VALUES_AT_ONCE:
                entry["data"] = orjson.Fragment(as_json(values_of(tensor)))
            else:
                entry["data"] = orjson.Fragment(await _text_in_pieces(tensor))
            entries.append(entry)
        reply: Message = {
            "model_name": self._name,
            "model_version": str(answer.version),
            "outputs": entries,
        }
        if request.id is not None:
            reply["id"] = orjson.Fragment(as_json(request.id))
        text = orjson.dumps(reply)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _in_order(self, found: Tensors) -> Tensors:
        if len(found) == len(self._inputs) == 1:
            return found
        if missing := [name for name, own in self._inputs.items() if own.key not in found]:
            raise Refusal(f"{missing[0]} is missing; expected {', '.join(self._inputs)}")
        rows = {name: found[own.key].shape[0] for name, own in self._inputs.items()}
        if len(set(rows.values())) > 1:
            counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
            raise Refusal(f"all inputs need the same count of rows: {counts}")
        return {own.key: found[own.key] for own in self._inputs.values()}

    def _wanted(self, document: Message) -> dict[str, bool]:
        all_binary = "parameters" in document and bool(_parameter(document, "binary_data_output"))
        if not document.get("outputs"):
            return dict.fromkeys(self._outputs, all_binary)
        wanted = {}
        for entry in _objects(document, "outputs"):
            if type(name := entry.get("name")) is not str or name not in self._outputs:
                raise Refusal(
                    f"{shown(name)} is not an output; expected {', '.join(self._outputs)}"
                )
            for extension in ("classification", "shared_memory_region"):
                if _parameter(entry, extension):
                    raise Refusal(f"{name} asks for {extension}, which is not supported")
            own = _parameter(entry, "binary_data")
            wanted[name] = all_binary if own is None else bool(own)
        return wanted


def parse_object(text: bytes) -> Message:
    try:
        try:
            document = orjson.loads(text)
        except orjson.JSONDecodeError:
            document = json.loads(text)  # clients write a bare NaN
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {str(error)[:200]}") from None
    if type(document) is not dict:
        raise Refusal('the body is not a JSON object; expected {"inputs": [...]}')
    return document


def as_json(document: Any) -> bytes:
    try:
        if b"null" not in (text := orjson.dumps(document)):  # which is what it makes of NaN
            return text
    except TypeError:  # a lone surrogate, or a very large number
        pass
    return json.dumps(document, separators=(",", ":")).encode()


async def _text_in_pieces(tensor: RawTensor) -> bytes:
    """Other requests get their turns meanwhile."""
    flat, pieces = tensor._replace(shape=(tensor.size,)), []
    for start in range(0, tensor.size, _VALUES_AT_ONCE):
        pieces += [b",", as_json(values_of(flat.rows(start, start + _VALUES_AT_ONCE)))[1:-1]]
        await asyncio.sleep(0)
    return b"".join([b"[", *pieces[1:], b"]"])


def _length(header: str, most: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= most):
        raise Refusal(f"{JSON_LENGTH} is {shown(header)}, and the body has {most} bytes")
    return int(header)


def _objects(document: Message, key: str) -> list[Message]:
    entries = document.get(key)
    if type(entries) is not list or any(type(entry) is not dict for entry in entries):
        raise Refusal(f"`{key}` is {shown(entries)}; expected a list of objects, each with a name")
    return entries


def _parameter(holder: Message, key: str) -> Any:
    if type(parameters := holder.get("parameters") or {}) is not dict:
        raise Refusal(f"`parameters` is {shown(parameters)}; expected an object")
    return parameters.get(key)
