"""The tracing process: `python -m dlctl.memory.analysis.entry PROJECT`.

It imports torch at once. It then reads from stdin a request to check the factories' arguments, a
question, or one and then the other, and writes a line to stdout for each. It ends when stdin
closes, so it does not outlive the launcher.
"""

from __future__ import annotations

import gc
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from dlctl.errors import DlctlError
from dlctl.memory.input_tracking import InputTracker


def main() -> NoReturn:
    incoming, outgoing = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what user code prints is no part of the reply
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_until_closed, args=(incoming, requests), daemon=True).start()
    for reply in _replies(Path(sys.argv[1]), requests):
        print(json.dumps(reply), file=outgoing, flush=True)
    _end()


def _replies(project: Path, requests: queue.SimpleQueue[str]) -> Iterator[dict[str, Any]]:
    gc.disable()  # a fifth of torch's import is spent collecting nothing
    import torch._dynamo  # noqa: F401  # optimizers import it, and tasks are forked with it

    from dlctl import torch_compat
    from dlctl.memory.analysis.estimator import answer
    from dlctl.memory.analysis.factory_check import FactoryCheck
    from dlctl.memory.trace.sample_batches import DatasetCache
    from dlctl.model.factories import enter_project
    from dlctl.spec.load.references import named_paths
    from dlctl.spec.run.config import RunConfig

    gc.freeze()
    gc.enable()
    watcher = InputTracker()
    enter_project(project)
    request, data = json.loads(requests.get()), DatasetCache()
    try:
        if "check" in request:
            config = RunConfig.from_yaml(request["check"])
            FactoryCheck(config, data if request["traces"] else None).run()
            gc.collect()  # the model that was built is no part of the trace
            yield {}
            request = json.loads(requests.get())
        estimate = answer(request, data)
    except DlctlError as error:
        yield {"error": error.to_record()}
        return
    named = named_paths(RunConfig.from_yaml(request["config"]), project)
    dependencies = watcher.record(named, without=torch_compat.generated_source_files())
    yield {"estimate": estimate, "dependencies": dependencies}


def _read_until_closed(incoming: TextIO, requests: queue.SimpleQueue[str]) -> None:
    for line in incoming:
        requests.put(line)
    _end()


def _end() -> NoReturn:
    """Along with any process that user code started."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
