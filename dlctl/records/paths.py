"""This module formats paths for messages."""

from __future__ import annotations

import os
from pathlib import Path


def display_path(path: Path) -> str:
    """Return the relative or the absolute form of a path, whichever is shorter."""
    return min(os.path.relpath(path), os.path.abspath(path), key=len)
