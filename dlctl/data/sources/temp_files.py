"""This module opens unnamed temporary files, which disappear however the process ends."""

from __future__ import annotations

import os
import tempfile
from typing import IO

from dlctl.protocol.paths import cache_folder


def on_disk() -> IO[bytes]:
    # Avoid /tmp, which is often in RAM.
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def in_memory() -> IO[bytes]:
    if not hasattr(os, "memfd_create"):  # macOS has only the page cache.
        return on_disk()
    return open(os.memfd_create("dlctl-examples"), "r+b")
