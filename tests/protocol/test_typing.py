"""Tests that mypy catches a misspelt field in a message between processes."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.processes

# Each wrong line follows its correct form, which mypy must accept.
PROGRAM = """
from typing import TypeVar

from protocol import rpc
from protocol.events import TaskEvent
from protocol.task_context import TaskContext
from protocol.task_specs import ScriptTaskSpec

Reply = TypeVar("Reply")

def call(call: rpc.Call[Reply]) -> Reply:
    raise NotImplementedError

def use(context: TaskContext[ScriptTaskSpec], event: TaskEvent) -> None:
    rpc.KillTasks(up_to=1)
    rpc.KillTasks(upto=1)  # wrong
    rpc.ListCheckpoints()
    rpc.ListCheckpoints(folder="a")  # wrong
    call(rpc.CleanHost(spared=[]))["removed"]
    call(rpc.CleanHost(spared=[]))["remvoed"]  # wrong
    rpc.SignalTasks(command="halt", up_to=1)
    rpc.SignalTasks(command="hlat", up_to=1)  # wrong
    next(context.commands()) == "halt"
    next(context.commands()) == "hlat"  # wrong
    context.spec["token"]
    context.spec["tokne"]  # wrong
    context.emit({"type": "started", "pid": 1})
    context.emit({"type": "started", "pdi": 1})  # wrong
    if event["type"] == "exit":
        event["code"]
        event["cdoe"]  # wrong
"""


def test_a_misspelt_field_of_a_call_a_command_or_an_event_fails_mypy(tmp_path):
    # In a copy, mypy does not follow dlctl/__init__.py to torch, which would take a minute.
    shutil.copytree(ROOT / "dlctl/protocol", tmp_path / "protocol")
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = ["--strict-equality", "--no-site-packages", "--cache-dir=/dev/null"]
    command = [sys.executable, "-m", "mypy", *flags, "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = set(re.findall(r"(?m)^(\S+): error:", output))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert rejected == {f"program.py:{n}" for n, line in lines if line.endswith("# wrong")}, output
