"""Runs the parts of `make gpu` one after another, each in a process with a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

_GRACE_SECONDS = 5


class Part(NamedTuple):
    command: list[str]
    share: float
    """Its weight when the time is divided."""


def run_parts(parts: dict[str, Part], deadline: float, env: dict[str, str]) -> dict[str, dict]:
    """Run every part, even if others fail. Time that one part leaves unused goes to the rest."""
    outcomes, shares = {}, sum(part.share for part in parts.values())
    for name, part in parts.items():
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        limit = (deadline - began) * part.share / shares - _GRACE_SECONDS
        shares -= part.share
        outcome = _run(part.command, max(limit, 1), env)
        if outcome == "out of time":
            print(f"{name} ran out of time; run it alone with ONLY={name}, or raise MINUTES")
        outcomes[name] = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}
    return outcomes


def exit_with(main: Callable[..., int]) -> None:
    """Run a part's `main` on the command line's words. Running out of time prints no traceback."""
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(command: list[str], seconds: float, env: dict[str, str]) -> str:
    process = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # SIGINT comes first, so that pytest prints the failures that it has seen so far.
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)
