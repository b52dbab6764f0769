"""This module checks the arguments of a run's factories from the launcher.

The checks that import or call a factory run in the tracing process: see analysis/factory_check.py.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable

from dlctl.errors import KeyPath
from dlctl.memory.client import EstimatorClient
from dlctl.protocol.paths import cache_folder
from dlctl.spec.load.run_file import RunFile
from dlctl.spec.load.signatures import check_in_source
from dlctl.spec.run.config import DEFAULT_LOSS
from dlctl.spec.run.factory import Factory

_MOST_REMEMBERED = 200
_USUAL_OPTIMIZERS = ("torch.optim:AdamW", "torch.optim:Adam", "torch.optim:SGD")


def check_project_factories(run: RunFile) -> None:
    """Check the project's factories by reading their source, with no subprocess and no import."""
    for key, factory in run.config.factories():
        check_in_source(key, factory, run.project)


def start_library_check(run: RunFile, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    """Start to check library factories, and return a function that waits for the result.

    This is for a run with no memory check, so it imports none of the project's files. It starts a
    process only for factories that have not passed before.
    """
    libraries = [pair for pair in run.config.factories() if _needs_importing(*pair)]
    digest = hashlib.sha256(repr([sys.executable, libraries]).encode()).hexdigest()[:32]
    marker = cache_folder() / "arguments" / digest
    if not libraries or marker.exists():
        return lambda: None
    client = EstimatorClient(run, "training", will_trace=False)
    cleanup.callback(client.close)

    def check() -> None:
        with contextlib.closing(client):
            has_passed = client.check_arguments()
        with contextlib.suppress(OSError):
            if has_passed:
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
                markers = sorted(marker.parent.iterdir(), key=os.path.getmtime)
                for old in markers[:-_MOST_REMEMBERED]:
                    old.unlink()

    return check


def _needs_importing(key: KeyPath, factory: Factory) -> bool:
    """Return whether the check must import a library. The usual loss and optimizers pass."""
    rate = factory.args.get("lr", 0)
    has_plain_rate = factory.args.keys() <= {"lr"} and type(rate) in (int, float) and rate >= 0
    if key == ("optimizer",) and factory.factory in _USUAL_OPTIMIZERS and has_plain_rate:
        return False
    return not factory.is_file and (factory.factory != DEFAULT_LOSS or bool(factory.args))
