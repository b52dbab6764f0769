"""This module runs a script as its rank 0, until its first steps have been traced."""

from __future__ import annotations

import contextlib
import os
import runpy
import signal
import sys
import tempfile
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from dlctl.errors import DlctlError
from dlctl.memory.input_tracking import TraceInputs
from dlctl.memory.messages import ErrorReply, EstimateReply, Reply, ScriptRequest
from dlctl.memory.ops.dispatch import paused
from dlctl.memory.script.estimate import estimate_of
from dlctl.memory.script.file_guard import FileGuard
from dlctl.memory.script.stand_ins import loading_data_in_process, pretending_cuda, refusing_spawn
from dlctl.memory.script.step_tracer import StepTracer
from dlctl.memory.trace.fake_process_group import faking_every_group
from dlctl.memory.trace.unbacked_tensor import UntraceableError
from dlctl.memory.trace.user_errors import wrap_user_error

_TIMEOUT_SECONDS = 600
_STEADY_STEP = 2
"""From this step on, the optimizer has its state."""


class ScriptRunner:
    """Runs the script, and calls `finish` with the reply from wherever the script then is.

    The script is never unwound, as a library's error handling might save a checkpoint.
    """

    def __init__(
        self, request: ScriptRequest, project: Path, finish: Callable[[Reply], NoReturn]
    ) -> None:
        self._request, self._send_and_exit = request, finish
        self._files = FileGuard(Path(request.folder).parent, project, self._give_up)
        self._tracer = StepTracer(request.device, on_done=self._report)

    def run(self) -> NoReturn:
        request, tracer = self._request, self._tracer
        self._set_up_as_rank_0()
        signal.signal(signal.SIGALRM, self._on_timeout)
        signal.alarm(_TIMEOUT_SECONDS)
        with contextlib.ExitStack() as stack:
            stack.enter_context(faking_every_group(request.device))
            stack.enter_context(loading_data_in_process())
            stack.enter_context(tracer.tracing())
            if request.device == "cuda":
                stack.enter_context(pretending_cuda(request.workers_on_host, tracer.on_gpu))
            stack.enter_context(self._files.guarding())
            stack.enter_context(refusing_spawn())
            try:
                self._run_script()
            except SystemExit as error:
                if error.code:
                    self._fail(error)
            except BaseException as error:
                self._fail(error)
            if not tracer.traces:
                problem = f"{request.script.title} ended without a step of a torch optimizer"
                self._finish_with(DlctlError(problem, "give it arguments with which it trains"))
            self._report()

    def _set_up_as_rank_0(self) -> None:
        request = self._request
        os.chdir(request.folder)
        temporary = Path(request.folder).with_name("tmp")
        temporary.mkdir()
        tempfile.tempdir = None
        ranks = dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"], 0)
        variables = ranks | {
            "WORLD_SIZE": request.workers,
            "ROLE_WORLD_SIZE": request.workers,
            "LOCAL_WORLD_SIZE": request.workers_on_host,
            "GROUP_WORLD_SIZE": -(-request.workers // request.workers_on_host),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 0,
            "TORCHELASTIC_RUN_ID": "memory-report",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "DLCTL_METRICS": temporary / "metrics.jsonl",
            "MLFLOW_TRACKING_URI": f"sqlite:///{temporary}/mlflow.db",
            "TMPDIR": temporary,
            "PWD": request.folder,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        if request.workers_on_host > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # as under torchrun; a kernel's workspace depends on it

    def _run_script(self) -> None:
        script = self._request.script
        sys.argv[:] = [script.title, *script.args]
        if script.module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(script.module, run_name="__main__", alter_sys=True)
        else:
            path = os.path.abspath(script.title)
            sys.path.insert(0, os.path.dirname(path))
            runpy.run_path(path, run_name="__main__")

    def _on_timeout(self, number: int, frame: types.FrameType | None) -> None:
        minutes = _TIMEOUT_SECONDS // 60
        self._give_up(f"is still running after {minutes} minutes, without two optimizer steps")

    def _give_up(self, problem: str) -> NoReturn:
        """End the trace at the script's current line."""
        error, stack = UntraceableError(problem), None
        for frame, line in traceback.walk_stack(sys._getframe()):
            stack = types.TracebackType(stack, frame, frame.f_lasti, line)
        self._fail(error.with_traceback(stack))

    def _fail(self, error: BaseException) -> NoReturn:
        failure = wrap_user_error(f"{self._request.script.title} cannot be traced", error)
        if isinstance(error, SystemExit):
            failure.hints += [f"its last output: {_last_output()}", "check the arguments after --"]
        elif self._request.device == "cpu" and "cuda" in str(error).lower():
            failure.hints.append("to trace it as on a GPU, add --device cuda to memory-report")
        elif "cuda" in str(error).lower():
            failure.hints.append("a trace has no real GPU, so skip that code to get a report")
        elif isinstance(error, ImportError | OSError):
            failure.hints.append(
                "it is traced on this machine, with the files that hosts would get"
            )
        self._finish_with(failure)

    def _finish(self, reply: Reply) -> NoReturn:
        self._files.remove_new_files()
        self._send_and_exit(reply)

    def _finish_with(self, error: DlctlError) -> NoReturn:
        self._finish(ErrorReply(error=error.to_record()))

    def _report(self) -> NoReturn:
        signal.alarm(0)
        if len(self._tracer.traces) < _STEADY_STEP:
            problem = f"{self._request.script.title} ended after one step, and two are needed"
            self._finish_with(DlctlError(problem, "give it arguments with which it trains longer"))
        with paused(), torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            estimate = estimate_of(self._tracer)
        self._finish(EstimateReply(estimate=estimate, inputs=TraceInputs([], [])))


def _last_output() -> str:
    """Return the last line of this process's stderr, which is a file."""
    sys.stderr.flush()
    tail = os.pread(2, 2000, max(0, os.fstat(2).st_size - 2000))
    return tail.decode(errors="replace").strip().rpartition("\n")[2]
