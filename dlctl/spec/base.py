"""This module has the base class of all settings, and the value types that they share."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dlctl.errors import did_you_mean

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

on_invalid_value: ContextVar[Callable[[InvalidValue], None] | None] = ContextVar(
    "on_invalid_value", default=None
)
"""This callback gets each new InvalidValue. It can raise to stop pydantic from going on."""


class InvalidValue(ValueError):
    """A validator raises this error for a wrong value, with hints on how to correct it.

    `at` is the path from the value being validated to the part that is wrong.
    """

    def __init__(self, text: str, *hints: str, at: Sequence[str | int] = ()) -> None:
        super().__init__("; ".join([text, *filter(None, hints)]))
        self.text = text
        self.hints = hints
        self.at = tuple(at)
        if callback := on_invalid_value.get():
            callback(self)


class Settings(BaseModel):
    """This is the base class of every section of a spec. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        # YAML reads a section whose lines are all commented out as null.
        return {} if value is None else value


def one_of(*choices: str) -> BeforeValidator:
    """Return a validator that accepts these words in any letter case."""

    def choose(value: Any) -> str:
        word = str(getattr(value, "value", value)).strip().lower().replace("_", "-")
        if word in choices:
            return word
        listed = "use " + " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))
        shown = "an empty value" if value is None else value
        raise InvalidValue(f"{shown} is not a choice", did_you_mean(word, choices), listed)

    return BeforeValidator(choose, Literal[choices])


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InvalidValue(f"expected a number, not {str(value).lower()}")
    return value


def _variable_name(name: str) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise InvalidValue(f"{name!r} is not a variable's name", "use letters, digits and _")
    return name


def _variable_value(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise InvalidValue("a variable cannot hold a NUL character")
    return str(value) if isinstance(value, int | float) else value


Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_boolean)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_refuse_boolean)]
Number = Annotated[float, BeforeValidator(_refuse_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_boolean)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Variables = dict[VariableName, Annotated[str, BeforeValidator(_variable_value, str | float | bool)]]
