"""Where dlctl keeps things on a machine."""

from __future__ import annotations

import os
from pathlib import Path

# In an agent's own folder:
CHECKPOINTS = "checkpoints"
CODE = "code"
EXPORTED = "exported"
INCOMING = "incoming"
SAVED_WORKDIR = "left"
LOCK = "agent.lock"
OUTPUTS = "outputs"
SERVED = "served"
SOCKET = "agent.sock"  # used relative to the folder, as a socket's path may have only 100 bytes
TRAINED = "trained"
WORKDIR_STATE = "worked-in.json"
PERSISTENT_DIRS = (CHECKPOINTS, SAVED_WORKDIR, OUTPUTS, TRAINED)
"""What outlives the agent, unless the launcher says that it has all that it needs."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".cache") / "dlctl"


def data_folder() -> Path:
    """The lasting folder that user code knows as DLCTL_DATA_DIR."""
    return Path(os.environ.get("DLCTL_DATA_DIR") or cache_folder() / "data").expanduser()


def agents_folder() -> Path:
    return cache_folder() / "agents"


def work_folder() -> Path:
    """Where running scripts have their working directories."""
    return cache_folder() / "work"


def blob_store_folder() -> Path:
    return cache_folder() / "files"


def build_cache_folder() -> Path:
    return cache_folder() / "shared"
