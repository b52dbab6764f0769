"""Submits a Slurm job for each of a sweep's variants, and follows them until all have ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, StoppedError
from dlctl.launch.detached.attach import follow_run
from dlctl.launch.detached.status import run_status
from dlctl.launch.launcher import LaunchOptions
from dlctl.launch.resume import load_resumed
from dlctl.launch.start import make_launcher
from dlctl.records.folder import RunFolder, is_run_folder
from dlctl.records.state import RunState
from dlctl.signals import POLL_SECONDS, Interrupts
from dlctl.sweeps.scheduler import has_finished
from dlctl.sweeps.variants import Variant

_SECONDS_PER_JOB, _MIN_PAUSE_SECONDS = 1, 3
"""Each job's status is one question to Slurm's controller, which all of a site's users share."""


def run_on_slurm(
    variants: Sequence[Variant],
    options: LaunchOptions,
    connector: Connector,
    on_update: Callable[[list[RunState | None]], None],
    detach: bool,
) -> StoppedError | None:
    """Submit the variants and follow them. Return the error that stopped them, if one did."""
    states: list[RunState | None] = [None] * len(variants)

    def active() -> list[tuple[int, RunFolder]]:
        found = ((n, state) for n, state in enumerate(states) if state and not state.has_ended)
        return [(number, RunFolder(state.folder)) for number, state in found]

    def stop_all() -> None:
        for _, folder in reversed(active()):  # the last go first, or they would start meanwhile
            folder.stop_request.touch()
            follow_run(folder, lambda *_: None, connector, stopping=True)

    try:
        for number, variant in enumerate(variants):
            states[number] = _submit(variant, options, connector)
            on_update(states)
    except DlctlError:
        stop_all()
        raise
    with Interrupts() as interrupts:
        while active() and not detach:
            deadline = time.monotonic() + max(_MIN_PAUSE_SECONDS, _SECONDS_PER_JOB * len(active()))
            while time.monotonic() < deadline and not interrupts.error:
                time.sleep(POLL_SECONDS)
            if interrupts.error:
                stop_all()
            for number, folder in active():
                states[number] = run_status(folder, connector)
            on_update(states)
    return interrupts.error


def _submit(variant: Variant, options: LaunchOptions, connector: Connector) -> RunState:
    folder, file, previous = variant.folder, variant.file, None
    if is_run_folder(folder.path) and not folder.never_started:
        state = run_status(folder, connector)
        if has_finished(state) or state.status in ("running", "waiting"):
            return state
        file, previous = load_resumed(folder.path, False, flags=[], cluster=file.config.cluster)
    launcher = make_launcher(
        file, previous, slurm=True, detach=True, run_dir=folder.path, **options
    )
    launcher.train(connector, detach=True)
    return run_status(folder, connector)
