"""These limits bound the time and memory that reading any spec can take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dlctl.errors import SpecError

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_TASKS = 100_000
MAX_JOBS = 50_000
MAX_RUN_TASKS = 20_000
"""This is lower than MAX_TASKS, because placing a task takes longer than parsing it."""
MAX_VALUES = 1_000_000
"""Values and characters are counted after YAML aliases are expanded."""
MAX_CHARACTERS = 16_000_000
MAX_TOKENS = 210_000
"""This bounds the keys and values in a YAML text. A mapping of MAX_TASKS tasks has 200,000."""
MAX_SETTINGS = 100_000
"""This bounds the values that pydantic validates: all but `jobs` and a factory's `args`."""
MAX_SETTING_LENGTH = 4096
MAX_NAME_LENGTH = 320
"""Every task repeats its job's name and its address. A DNS name has at most 253 characters."""
_MAX_ADDED_VALUES = 30_000
_CHARACTERS_PER_VALUE = 50  # so many take as long to dump and load as one value
_MAX_INTEGER_BITS = 14_000  # Python refuses to print an integer of more than 4,300 digits


def too_deep(name: str) -> SpecError:
    hint = "flatten it, and check that no alias is inside its own anchor"
    return SpecError(f"{name} nests deeper than {MAX_DEPTH} levels", hint)


def too_large(name: str, problem: str) -> SpecError:
    hint = "keep long data in a file that your code reads, and write a host's tasks like gpu1*8"
    return SpecError(f"{name} is too large: {problem}", hint)


def too_long_a_number(name: str) -> SpecError:
    return SpecError(f"{name} holds a number with too many digits", "put it in quotes")


def check_aliases(settings: Any, written_characters: int, name: str) -> None:
    """Refuse settings that YAML aliases make much larger, since every task gets them expanded."""
    (size := SizeCounter()).copy(settings, name)
    added = size.values + size.characters // _CHARACTERS_PER_VALUE - written_characters
    if added > _MAX_ADDED_VALUES:
        problem = f"its aliases add more than {_MAX_ADDED_VALUES:,} values, or as much text"
        raise too_large(name, problem)


@dataclass
class SizeCounter:
    """This counts the values and characters in a spec, and raises when one exceeds its limit."""

    values: int = 0
    characters: int = 0

    def copy(self, value: Any, name: str, depth: int = 0) -> Any:
        """Count a value, and return a deep copy of it in JSON's types.

        The copy has its aliases expanded, so that an override changes only one place.
        """
        if depth > MAX_DEPTH:
            raise too_deep(name)
        if isinstance(value, dict | list | tuple):
            self.values += len(value)
            if self.values > MAX_VALUES:
                raise too_large(name, f"it has more than {MAX_VALUES:,} values, aliases expanded")
            if isinstance(value, dict):
                pairs = value.items()
                return {self._scalar(k, name): self.copy(v, name, depth + 1) for k, v in pairs}
            return [self.copy(item, name, depth + 1) for item in value]
        return self._scalar(value, name)

    def _scalar(self, value: Any, name: str) -> Any:
        if isinstance(value, int):
            if value.bit_length() > _MAX_INTEGER_BITS:
                raise too_long_a_number(name)
            self.characters += value.bit_length() // 3
        elif value is not None and not isinstance(value, float):
            value = value if isinstance(value, str) else str(value)
            self.characters += len(value)
        if self.characters > MAX_CHARACTERS:
            problem = f"it has more than {MAX_CHARACTERS:,} characters, aliases expanded"
            raise too_large(name, problem)
        return value
