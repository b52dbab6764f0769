"""This is the tracing process: `python -m dlctl.memory.analysis.entry PROJECT`.

The process imports torch at once. It then reads requests from stdin and writes replies to stdout,
as dlctl.memory.messages describes. It exits when stdin closes, so it never outlives the launcher.
"""

from __future__ import annotations

import gc
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn, TextIO


def main() -> NoReturn:
    _serve(Path(sys.argv[1]), *connect_to_launcher())
    exit_now()


def connect_to_launcher() -> tuple[queue.SimpleQueue[str], TextIO]:
    """Take stdin and stdout for messages. Return the lines that arrive, and where to reply."""
    incoming, outgoing = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what user code prints must not mix with the replies
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_until_closed, args=(incoming, lines), daemon=True).start()
    return lines, outgoing


def _serve(project: Path, lines: queue.SimpleQueue[str], outgoing: TextIO) -> None:
    gc.disable()  # the collector would take a fifth of torch's import time, and find no garbage
    import torch._dynamo  # noqa: F401  # tasks have it too, so it counts in the baseline RAM

    from dlctl import torch_compat
    from dlctl.errors import DlctlError
    from dlctl.memory import messages
    from dlctl.memory.analysis.estimator import Estimator
    from dlctl.memory.analysis.factory_check import FactoryCheck
    from dlctl.memory.input_tracking import InputTracker
    from dlctl.memory.trace.sample_batches import DatasetCache
    from dlctl.model.factories import enter_project
    from dlctl.spec.load.references import named_paths
    from dlctl.spec.run.config import RunConfig

    gc.freeze()
    gc.enable()

    def send(reply: messages.Reply) -> None:
        outgoing.write(messages.encode(reply))
        outgoing.flush()

    tracker, datasets = InputTracker(), DatasetCache()
    enter_project(project)
    try:
        while isinstance(request := messages.decode_request(lines.get()), messages.CheckRequest):
            config = RunConfig.from_yaml(request.config)
            FactoryCheck(config, datasets if request.will_trace else None).run()
            gc.collect()  # the model that the check built must not count in the trace
            send(messages.CheckReply())
        assert isinstance(request, messages.EstimateRequest)
        estimate = Estimator(request, datasets).estimate()
    except DlctlError as error:
        send(messages.ErrorReply(error=error.to_record()))
        return
    inputs = tracker.finish(
        include=named_paths(RunConfig.from_yaml(request.config), project),
        exclude=torch_compat.generated_source_files(),
    )
    send(messages.EstimateReply(estimate=estimate, inputs=inputs))


def _read_until_closed(incoming: TextIO, lines: queue.SimpleQueue[str]) -> None:
    for line in incoming:
        lines.put(line)
    exit_now()


def exit_now() -> NoReturn:
    """Exit at once, and kill any process that user code started.

    A normal exit cannot be used: the reader thread must be able to end a trace that is running.
    """
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
