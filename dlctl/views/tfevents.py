"""This module encodes and decodes the scalars in TensorBoard's event files.

No ready-made library suits the launcher: torch's and tensorboardX's import torch, and the
`tensorboard` package installs gRPC, Pillow and a web server. So protobuf encodes the events and
google-crc32c checksums them. Both are imported on first use, to keep the launcher's start fast.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import Any

# These are the fields of TensorFlow's event.proto and summary.proto that a scalar needs.
_SCHEMA = """
name: "event.proto"
message_type {
  name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type: TYPE_MESSAGE type_name: ".Summary" }
}
message_type {
  name: "Summary"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Value" }
}
message_type {
  name: "Value"
  field { name: "tag" number: 1 type: TYPE_BYTES }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "tensor" number: 8 type: TYPE_MESSAGE type_name: ".Tensor" }
}
message_type {
  name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "content" number: 4 type: TYPE_BYTES }
  field { name: "floats" number: 5 label: LABEL_REPEATED type: TYPE_FLOAT }
  field { name: "doubles" number: 6 label: LABEL_REPEATED type: TYPE_DOUBLE }
}
"""
_CRC_MASK_DELTA = 0xA282EAD8
HEADER_BYTES = 12
_CHECKSUM_BYTES = 4
_FLOAT32 = 1


def encode_record(**fields: Any) -> bytes:
    """Encode one TensorFlow Event as a TFRecord: its length and its data, each with a checksum."""
    data = _event_class()(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc32c(length) + data + _masked_crc32c(data)


def record_size(header: bytes) -> int:
    """Return the size of the record that begins with these bytes. Raises ValueError if damaged."""
    if _masked_crc32c(header[:8]) != header[8:HEADER_BYTES]:
        raise ValueError("a record's length fails its checksum")
    return HEADER_BYTES + struct.unpack("<Q", header[:8])[0] + _CHECKSUM_BYTES


def scalars_in(record: bytes) -> Iterator[tuple[int, str, float]]:
    """Yield the step, tag and value of each scalar in a whole record. A damaged one has none."""
    from google.protobuf.message import DecodeError

    data = record[HEADER_BYTES:-_CHECKSUM_BYTES]
    if _masked_crc32c(data) != record[-_CHECKSUM_BYTES:]:
        return
    try:
        event = _event_class().FromString(data)
    except DecodeError:
        return
    for value in event.summary.value:
        tensor, numbers = value.tensor, [*value.tensor.floats, *value.tensor.doubles]
        if value.HasField("simple_value"):
            numbers = [value.simple_value]
        elif tensor.dtype == _FLOAT32 and len(tensor.content) == 4:
            numbers = list(struct.unpack("<f", tensor.content))
        if len(numbers) == 1:
            # Seven digits undo float32's rounding, or 0.9 would miss `--require 'accuracy>=0.9'`.
            yield event.step, value.tag.decode(errors="replace"), float(f"{numbers[0]:.7g}")


def _masked_crc32c(data: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF)


@functools.cache
def _event_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Event"]
