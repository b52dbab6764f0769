"""The folders and files that dlctl keeps on a machine. The names on disk are frozen."""

from __future__ import annotations

import os
from pathlib import Path

# The names below are relative to an agent's folder.
CHECKPOINTS = "checkpoints"
CODE = "code"
"""The shipped project, which is the tasks' working directory."""
EXPORTED = "exported"
"""The shards of an exported data set."""
INCOMING = "incoming"
"""A script's outputs on their way into its working directory."""
JOURNAL = "journal"
"""The events from which another supervisor continues, and the agent's vote."""
JOURNAL_HEAD, JOURNAL_VOTE = f"{JOURNAL}/head.json", f"{JOURNAL}/vote.json"
LOCK = "agent.lock"
"""The agent holds a lock on this file for as long as it runs."""
OUTPUTS = "outputs"
"""The files that hooks write."""
OUTPUT_COPIES = "copies"
"""The copies of what a script has written on other hosts."""
PRETRAINED = "pretrained"
"""The config, tokenizer and weights of the model that a run fine-tunes."""
SAVED_WORKDIR = "left"
"""A script's working directory, after its agent has exited."""
SERVED = "served"
"""The weights that replicas load."""
SOCKET = "agent.sock"
"""Always used as a relative path, because a socket's path may have only about 100 bytes."""
TRAINED = "trained"
"""The final weights."""
WARM_EXPIRY = "expires"
"""In a warm parent's folder, a file whose modification time says when the parent ends."""
WORKDIR_STATE = "worked-in.json"
"""What the agent needs in order to find a script's changes to its working directory."""

PERSISTENT_DIRS = (CHECKPOINTS, JOURNAL, SAVED_WORKDIR, OUTPUT_COPIES, OUTPUTS, TRAINED)
"""The folders that outlive the agent, unless the launcher has fetched all that it needs."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".cache") / "dlctl"


def data_folder() -> Path:
    """Return the folder that user code knows as DLCTL_DATA_DIR. It persists across runs."""
    return Path(os.environ.get("DLCTL_DATA_DIR") or cache_folder() / "data").expanduser()


def agents_folder() -> Path:
    """Return the folder that holds one folder for each agent."""
    return cache_folder() / "agents"


def warm_folder() -> Path:
    """Return the folder that holds one folder for each warm parent."""
    return cache_folder() / "warm"


def work_folder() -> Path:
    """Return the folder that holds the working directories of running scripts."""
    return cache_folder() / "work"


def blob_store_folder() -> Path:
    return cache_folder() / "files"


def bytecode_folder() -> Path:
    """Return the folder that holds the agent's compiled modules, by the hash of their source."""
    return cache_folder() / "bytecode"


def build_cache_folder() -> Path:
    return cache_folder() / "shared"
