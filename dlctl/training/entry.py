"""The entry points of a forked task. Each tells the launcher how it ended."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

import torch

from dlctl.model.factories import enter_project
from dlctl.protocol.paths import CODE
from dlctl.protocol.task_context import TaskContext
from dlctl.training.evaluation.evaluator_task import evaluate
from dlctl.training.runtime.allocator import configure_allocator
from dlctl.training.runtime.failure import describe_failure
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.strategies.parameter_server.ps_task import hold_parameters
from dlctl.training.worker import work

_JOBS = {"worker": work, "ps": hold_parameters, "evaluator": evaluate}


def train(link: TaskContext) -> None:
    post, project = TaskRuntime(link), link.folder / CODE
    link.emit("started", pid=os.getpid())
    try:
        configure_allocator(post.device, link.spec["memory"])
        torch.set_num_threads(link.spec["threads"])
        post.take_up()
        enter_project(project)
        _JOBS[post.role](post)
        post.finish()
    except BaseException as error:
        failure, where = describe_failure(error, project), post.reporter.place
        link.emit("failure", **failure, place=where, committed=post.rescue.last_commit)
        post.rescue.leave(1)


def remote_call(link: TaskContext) -> None:
    """Call one of dlctl's functions inside the project, and send back its result."""
    project = Path(link.spec["project"] or link.folder / CODE)
    try:
        module, _, name = link.spec["entry"].partition(":")
        function = getattr(importlib.import_module(module), name)
        sys.dont_write_bytecode = True  # the project may be the user's own folder
        enter_project(project)
        link.emit("answer", result=function(link.spec["request"]))
    except BaseException as error:
        link.emit("failure", **describe_failure(error, project))
