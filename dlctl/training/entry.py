"""The entry points of a task that the agent forks. Each reports to the launcher how it ended."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from dlctl.hf.hub import use_shipped_model
from dlctl.model.factories import enter_project
from dlctl.protocol.paths import CODE
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_events import Role
from dlctl.protocol.task_specs import RemoteCallSpec, TrainingTaskSpec
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.evaluation.evaluator_task import run_evaluator
from dlctl.training.runtime.allocator import configure_allocator
from dlctl.training.runtime.failure import describe_failure
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.strategies.parameter_server.ps_task import run_ps_task
from dlctl.training.worker import run_worker

_MAIN_OF_ROLE: dict[Role, Callable[[TaskRuntime, CheckpointManager], None]] = {
    "worker": run_worker,
    "ps": run_ps_task,
    "evaluator": run_evaluator,
}


def train(context: TaskContext[TrainingTaskSpec]) -> None:
    """Run a worker, a ps task or an evaluator until training ends."""
    use_shipped_model(context.folder)
    runtime = TaskRuntime(context)
    checkpoints = CheckpointManager(runtime)
    context.emit({"type": "started", "pid": os.getpid()})
    try:
        start_task(runtime, checkpoints)
        _MAIN_OF_ROLE[runtime.role](runtime, checkpoints)

        runtime.timeline.begin_phase("end")
        checkpoints.wait_for_writes_and_copies()
        runtime.reporter.report_finished()
        checkpoints.saver.release_callbacks()
        # The server is left to end with the process, because destroying a gloo group can deadlock
        # in torch 2.6.
    except BaseException as error:
        failure = describe_failure(error, context.folder / CODE)
        failure["place"] = runtime.reporter.location
        failure["committed"] = checkpoints.saver.last_commit
        context.emit(failure)
        checkpoints.saver.save_and_exit(1)


def start_task(runtime: TaskRuntime, checkpoints: CheckpointManager) -> None:
    """Set up the process, connect it to its peers, and enter the project."""
    spec = runtime.context.spec
    configure_allocator(runtime.device, spec["memory"])
    torch.set_num_threads(spec["threads"])
    runtime.connect()
    checkpoints.start_transfers()
    enter_project(runtime.folder / CODE)


def remote_call(context: TaskContext[RemoteCallSpec]) -> None:
    """Call one of dlctl's functions inside the project, and send back its result."""
    spec = context.spec
    project = Path(spec["project"] or context.folder / CODE)
    use_shipped_model(context.folder)
    try:
        module, _, name = spec["entry"].partition(":")
        function = getattr(importlib.import_module(module), name)
        sys.dont_write_bytecode = True  # The project may be the user's own folder.
        enter_project(project)
        context.emit({"type": "answer", "result": function(spec["request"])})
    except BaseException as error:
        context.emit(describe_failure(error, project))
