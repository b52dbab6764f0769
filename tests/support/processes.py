"""This module reads facts about processes, any of which may end while it is being read."""

import contextlib

import psutil


def read(process, fact):
    """Return a process's `name`, `cmdline` or `environ` as text. It is empty if that has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return str(getattr(process, fact)())
    return ""
