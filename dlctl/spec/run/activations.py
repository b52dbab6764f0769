"""Where each layer's activations wait for the backward pass."""

from __future__ import annotations

from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import field_validator

from dlctl.spec.base import Settings, one_of


class CacheMode(str, Enum):
    DEVICE = "device"
    """Kept where they were made, as stock autograd does."""
    HOST = "host"
    """Moved to host RAM, and brought back."""
    NONE = "none"
    """Dropped, and computed again."""


Mode = Literal["device", "host", "none"]


class CacheSettings(Settings):
    default: Annotated[Mode | Literal["auto"], one_of("device", "host", "none", "auto")] = "device"
    layers: dict[str, Annotated[Mode, one_of("device", "host", "none")]] = {}

    @field_validator("layers", mode="before")
    @classmethod
    def _numbers_are_names(cls, layers: Any) -> Any:
        # The children of a Sequential are named 0, 1..., which YAML reads as numbers.
        if isinstance(layers, dict):
            return {str(key) if type(key) is int else key: mode for key, mode in layers.items()}
        return {} if layers is None else layers
