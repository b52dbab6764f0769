"""Files with no name, which go with the process however it ends."""

from __future__ import annotations

import os
import tempfile
from typing import IO

from dlctl.protocol.paths import cache_folder


def on_disk() -> IO[bytes]:
    # Not in /tmp, which is often RAM.
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def in_memory() -> IO[bytes]:
    if not hasattr(os, "memfd_create"):  # macOS, where the page cache has to do
        return on_disk()
    return open(os.memfd_create("dlctl-examples"), "r+b")
