"""This module pauses Python's garbage collector while a script imports torch.

Those imports make many objects and almost no garbage, and the collector would spend a
sixth of their time on them.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from dlctl.watcher.import_hook import around_import

_SLOW_MODULES = ("torch", "torch._dynamo")  # The first optimizer imports the second.
_FROZEN_AT_START = gc.get_freeze_count()  # Python 3.12 freezes some objects by itself.


def install() -> None:
    for name in _SLOW_MODULES:
        around_import(name, _collector_paused)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.collect()  # The script's own garbage may hold tensors, which the import would have freed.
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() <= _FROZEN_AT_START:  # What the script has frozen must stay so.
            # This moves the new objects to the oldest generation without examining them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
