"""The `example` setting gives the shapes of one example of a batch, without the batch axis."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, TypeAdapter

from dlctl.errors import did_you_mean
from dlctl.spec.base import Index, InvalidValue, Settings

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)
TEXT, SAMPLE_TEXT = "string", "some text"
"""These are the dtype of a text input, and its value in a synthetic batch."""
_DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}


class VaryingAxis(Settings):
    """This is an axis whose length varies between batches, up to `max`."""

    max: Index


def _dtype(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in (*DTYPES, TEXT):
        raise InvalidValue(
            f"{value} is not a dtype", did_you_mean(name, (*DTYPES, TEXT)) or "like float32"
        )
    return name


def _axis(value: Any) -> int | VaryingAxis:
    if isinstance(value, dict | VaryingAxis):
        return VaryingAxis.model_validate(value)
    if type(value) is not int or value < 0:
        raise InvalidValue(f"{value} is not a length", "write a number, or {max: 512} if it varies")
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.model_dump()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


class TensorSpec(Settings):
    """This is the shape and dtype of one tensor of an example."""

    shape: list[
        Annotated[
            int | VaryingAxis, PlainValidator(_axis, int | VaryingAxis), PlainSerializer(_plain)
        ]
    ] = Field(examples=["[1, 28, 28]"])
    dtype: Annotated[str, BeforeValidator(_dtype)] = "float32"

    @property
    def largest_shape(self) -> list[int]:
        return [axis if isinstance(axis, int) else axis.max for axis in self.shape]


def _example(value: Any) -> list[TensorSpec] | dict[str, TensorSpec]:
    if isinstance(value, dict) and value and not isinstance(value.get("shape"), list):
        return TypeAdapter(dict[str, TensorSpec]).validate_python(value)
    if isinstance(value, list) and value:
        return TypeAdapter(list[TensorSpec]).validate_python(value)
    raise InvalidValue(
        "expected a list of tensors, or a mapping of them for dict batches",
        "like [{shape: [784], dtype: float32}, {shape: [], dtype: int64}]",
    )


Example = Annotated[
    list[TensorSpec] | dict[str, TensorSpec],
    PlainValidator(_example, list[TensorSpec] | dict[str, TensorSpec]),
    PlainSerializer(_plain),
]


def sample_text(shape: list[int]) -> Any:
    """Return a synthetic text input of this shape, as nested lists."""
    return [sample_text(shape[1:]) for _ in range(shape[0])] if shape else SAMPLE_TEXT
