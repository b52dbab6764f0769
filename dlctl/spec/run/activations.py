"""The `cache` settings say where each layer's activations are kept for the backward pass."""

from __future__ import annotations

from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import field_validator

from dlctl.spec.base import Settings, one_of


class CacheMode(str, Enum):
    """A cache mode says what happens to a layer's activations until the backward pass."""

    DEVICE = "device"
    """They stay on the device, as in plain PyTorch."""
    HOST = "host"
    """They are moved to host RAM and back (activation offloading)."""
    NONE = "none"
    """They are dropped and recomputed (activation or gradient checkpointing)."""


Mode = Literal["device", "host", "none"]


class CacheSettings(Settings):
    """This is the `cache` section: a default cache mode, and modes for layers by pattern."""

    default: Annotated[Mode | Literal["auto"], one_of("device", "host", "none", "auto")] = "device"
    layers: dict[str, Annotated[Mode, one_of("device", "host", "none")]] = {}

    @field_validator("layers", mode="before")
    @classmethod
    def _numbers_are_names(cls, layers: Any) -> Any:
        # The children of a Sequential are named 0, 1..., which YAML reads as numbers.
        if isinstance(layers, dict):
            return {str(key) if type(key) is int else key: mode for key, mode in layers.items()}
        return {} if layers is None else layers
