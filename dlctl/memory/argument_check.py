"""The launcher's check of the factories' arguments, made while hosts connect."""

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
    """Check the project's own factories by their text, which takes no process and no import."""
    for key, factory in run.config.factories():
        check_in_source(key, factory, run.project)


def start_library_check(run: RunFile, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    """Return the check for a run with no memory check, which imports none of the project's files.

    It starts a process only for library factories that it has not seen pass before.
    """
    libraries = [pair for pair in run.config.factories() if _needs_importing(*pair)]
    digest = hashlib.sha256(repr([sys.executable, libraries]).encode()).hexdigest()[:32]
    passed = cache_folder() / "arguments" / digest
    if not libraries or passed.exists():
        return lambda: None
    process = EstimatorClient(run, "training", traces=False)
    cleanup.callback(process.close)

    def check() -> None:
        with contextlib.closing(process):
            has_passed = process.check_arguments()
        with contextlib.suppress(OSError):
            if has_passed:
                passed.parent.mkdir(parents=True, exist_ok=True)
                passed.touch()
                for old in sorted(passed.parent.iterdir(), key=os.path.getmtime)[
                    :-_MOST_REMEMBERED
                ]:
                    old.unlink()

    return check


def _needs_importing(key: KeyPath, factory: Factory) -> bool:
    """Say whether a library has to be asked. The usual loss and optimizers are known to work."""
    rate = factory.args.get("lr", 0)
    has_plain_rate = factory.args.keys() <= {"lr"} and type(rate) in (int, float) and rate >= 0
    if key == ("optimizer",) and factory.factory in _USUAL_OPTIMIZERS and has_plain_rate:
        return False
    return not factory.is_file and (factory.factory != DEFAULT_LOSS or bool(factory.args))
