"""A factory refers to user code as `file.py:name` or `package.module:name`, with arguments."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from dlctl.spec.base import InvalidValue, Settings, one_of

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(?:.+\.py|{_DOTTED}):{_DOTTED}")


def _reference(value: Any) -> str:
    text = str(value).strip()
    if isinstance(value, str) and _REFERENCE.fullmatch(text):
        return text
    hint = "write file.py:name or package.module:name"
    if text.endswith(".py"):
        hint = f"name the function or class too, like {text}:build"
    elif "." in text and re.fullmatch(_DOTTED, text):
        hint = "did you mean {}:{}?".format(*text.rsplit(".", 1))
    raise InvalidValue(f"{text} does not name a function or class", hint)


class Factory(Settings):
    """A factory is a function or class in user code, and the arguments to call it with."""

    factory: Annotated[str, BeforeValidator(_reference)] = Field(examples=["model.py:build"])
    args: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _bare_reference(cls, value: Any) -> Any:
        return {"factory": _reference(value)} if isinstance(value, str) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        written_out = dict(handler(schema))
        needs_more = set(handler.resolve_ref_schema(written_out).get("required", ())) - {"factory"}
        return written_out if needs_more else {"anyOf": [{"type": "string"}, written_out]}

    @field_validator("args", mode="before")
    @classmethod
    def _no_args(cls, value: Any) -> Any:
        return {} if value is None else value

    @property
    def source(self) -> str:
        """Return the file or module that defines the factory."""
        return self.factory.rpartition(":")[0]

    @property
    def attribute(self) -> str:
        return self.factory.rpartition(":")[2]

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")


class Function(Factory):
    """This is a factory for a setting that needs a function, such as `loss`.

    A bare reference names the function itself. With `args`, it is called to make the function.
    """

    bare: SkipJsonSchema[bool] = Field(default=False, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _bare_reference(cls, value: Any) -> Any:
        return {"factory": _reference(value), "bare": True} if isinstance(value, str) else value

    @model_serializer
    def _as_written(self) -> str | dict[str, Any]:
        return self.factory if self.bare else {"factory": self.factory, "args": self.args}


class OptimizerFactory(Factory):
    """This is the `optimizer` section. Its factory gets the parameters as its first argument."""

    factory: Annotated[str, BeforeValidator(_reference)] = "torch.optim:AdamW"


class SchedulerFactory(Factory):
    """This is a `scheduler` from user code. Its factory gets the optimizer as first argument."""

    interval: Annotated[Literal["step", "epoch", "eval"], one_of("step", "epoch", "eval")] = Field(
        examples=["step (or epoch)"]
    )
    metric: str | None = None
    """This is the metric that is passed to a scheduler such as ReduceLROnPlateau."""

    @model_validator(mode="after")
    def _metric_has_effect(self) -> SchedulerFactory:
        if self.metric and self.interval == "step":
            hint = "set interval to eval or epoch"
            raise InvalidValue("is not known at every step", hint, at=["metric"])
        return self
