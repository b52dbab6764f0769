"""The entry points of a forked task. Each tells the launcher how it ended."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

import torch

from dlctl.agent.folders import CODE
from dlctl.agent.link import TaskLink
from dlctl.model.factories import enter_project
from dlctl.training.evaluator import evaluate
from dlctl.training.failure import describe_failure
from dlctl.training.footprint import prepare_allocator
from dlctl.training.post import Post
from dlctl.training.strategies.parameter_server.job import hold_parameters
from dlctl.training.worker import work

_JOBS = {"worker": work, "ps": hold_parameters, "evaluator": evaluate}


def train(link: TaskLink) -> None:
    post, project = Post(link), link.folder / CODE
    link.emit("started", pid=os.getpid())
    try:
        prepare_allocator(post.device, link.order["memory"])
        torch.set_num_threads(link.order["threads"])
        post.take_up()
        enter_project(project)
        _JOBS[post.role](post)
        post.finish()
    except BaseException as error:
        failure, where = describe_failure(error, project), post.reporter.place
        link.emit("failure", **failure, place=where, committed=post.rescue.last_commit)
        post.rescue.leave(1)


def answer(link: TaskLink) -> None:
    """Call one of dlctl's functions inside the project, and send back its result."""
    project = Path(link.order["project"] or link.folder / CODE)
    try:
        module, _, name = link.order["entry"].partition(":")
        function = getattr(importlib.import_module(module), name)
        sys.dont_write_bytecode = True  # the project may be the user's own folder
        enter_project(project)
        link.emit("answer", result=function(link.order["request"]))
    except BaseException as error:
        link.emit("failure", **describe_failure(error, project))
