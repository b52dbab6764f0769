"""This module installs the watcher as Python starts. It waits for the script to import torch.

Importing torch any sooner would change the script, which may first set CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import json
import os

from dlctl.protocol.stack_dumps import StackDumps
from dlctl.watcher import fast_imports
from dlctl.watcher.import_hook import after_import


def install(channel: int, stack_file: str) -> None:
    """Install the watcher. `channel` is the descriptor of a socket to the script wrapper."""
    stacks, pid = StackDumps(stack_file), os.getpid()

    def start() -> None:
        if os.getpid() != pid:  # the script forked before it imported torch
            return
        try:
            from dlctl.watcher.watcher import Watcher

            Watcher(channel, stacks).start()
        except Exception as error:
            os.write(channel, json.dumps({"error": repr(error)}).encode() + b"\n")

    after_import("torch", start)
    fast_imports.install()
