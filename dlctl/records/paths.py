"""Paths as people read them."""

from __future__ import annotations

import os
from pathlib import Path


def display_path(path: Path) -> str:
    """As it is best typed from here."""
    return min(os.path.relpath(path), os.path.abspath(path), key=len)
