"""This module keeps a trace from reading the files of pretrained weights into memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from dlctl.memory.trace.recorder import TraceRecorder


@contextlib.contextmanager
def mapping_weight_files(recorder: TraceRecorder) -> Iterator[None]:
    """Memory-map the files of pretrained weights, so that a trace never reads them."""
    load: Any = torch.load

    def mapped(file: Any, *args: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            with contextlib.suppress(RuntimeError):  # a file of the format before torch 1.6
                loaded = load(file, *args, **{**options, "mmap": True})
                if not options.get("mmap"):  # a task will read all of it into RAM
                    recorder.label(loaded, "working_fixed")
                return loaded
        return load(file, *args, **options)

    # torch.load is patched because the user's factory calls it. Without the variable, transformers
    # would convert weights on other threads, where operators are not intercepted.
    with patch("torch.load", mapped), _environment_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"):
        yield


@contextlib.contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable. patch.dict would read them all, and a cached estimate would depend on all."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before
