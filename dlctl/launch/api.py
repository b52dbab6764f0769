"""Provides `dlctl.train`, the train command as a Python function."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, SpecError, StoppedError
from dlctl.launch.resume import PreviousRun, load_resumed
from dlctl.launch.start import make_launcher, refuse_if_queued
from dlctl.records.result import RunResult
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.load.script import (
    is_script,
    load_script,
    run_file_flag_overrides,
    script_flag_overrides,
)
from dlctl.spec.load.spec_file import AnyFile, PathLike


def train(
    run_file: PathLike | None = None,
    *,
    resume: PathLike | None = None,
    update_code: bool = False,
    cluster: PathLike | ClusterConfig | None = None,
    hosts: str | Sequence[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    env: Iterable[str] = (),
    run_dir: PathLike | None = None,
    dry_run: bool = False,
    memory_check: bool = True,
    require_fit: bool = False,
    require: Iterable[str] = (),
    detach: bool = False,
    slurm: bool = False,
    accept_new_host_keys: bool = False,
    module: bool = False,
    no_python: bool = False,
    budget: int | str | None = None,
    args: Sequence[object] = (),
    nproc_per_node: int | str | None = None,
    max_restarts: int | None = None,
    outputs: PathLike | Sequence[PathLike] = (),
    gpus: int | None = None,
    wait: float | str | None = None,
    keep_warm: float | str | None = None,
) -> RunResult:
    """Train as `dlctl train` does, without printing. `overrides` corresponds to --set.

    If the run does not succeed, this raises a DlctlError, whose `result` says how far the run came.
    On SIGINT or SIGTERM the tasks save and exit, and then the signal has its usual effect.
    """
    paths = [outputs] if isinstance(outputs, str | os.PathLike) else outputs
    try:
        connector = Connector(accept_new_keys=accept_new_host_keys)
        if resume is not None and run_file is None:
            refuse_if_queued(resume, connector)
        file, previous = load_run(
            run_file,
            resume,
            update_code,
            module,
            no_python,
            flags=script_flag_overrides(nproc_per_node, max_restarts, paths, args, keep_warm),
            cluster=cluster,
            hosts=hosts,
            overrides=overrides,
            env=env,
            slurm=slurm,
        )
        launcher = make_launcher(
            file,
            previous,
            slurm=slurm,
            detach=detach,
            gpus=gpus,
            wait=wait,
            run_dir=None if run_dir is None else Path(run_dir),
            memory_check=memory_check,
            require_fit=require_fit,
            budget=budget,
            require=[require] if isinstance(require, str) else require,
        )
        return launcher.plan().result() if dry_run else launcher.train(connector, detach=detach)
    except DlctlError as error:
        if not isinstance(error.result, RunResult):
            error.result = RunResult.never_started(error)
        if isinstance(error, StoppedError) and error.signal_number:
            signal.raise_signal(error.signal_number)
        raise


def load_run(
    run_file: PathLike | None,
    resume: PathLike | None,
    update_code: bool,
    module: bool,
    no_python: bool = False,
    **changes: Any,
) -> tuple[AnyFile, PreviousRun | None]:
    """Load a run file, a script or a run to resume. `changes` are the fields of `CliOverrides`."""
    if resume is not None and (run_file is not None or module or no_python):
        hint = "a resumed run has its settings; change them with --set"
        raise SpecError("both a RUN_FILE and --resume are given", hint)
    if resume is not None:
        return load_resumed(resume, update_code, **changes)
    if update_code:
        raise SpecError("--update-code is for --resume", "a new run takes the project as it is")
    if run_file is None:
        raise SpecError(
            "a RUN_FILE, a script or --resume is needed", "`dlctl init` writes a run file"
        )
    if is_script(run_file, module, no_python):
        return load_script(os.fspath(run_file), module, no_python, **changes), None
    changes["flags"] = run_file_flag_overrides(changes["flags"])
    return load_run_file(run_file, **changes), None
