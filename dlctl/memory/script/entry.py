"""This is the process that traces a script. It answers one `ScriptRequest`, and exits."""

from __future__ import annotations

import gc
import os
import sys
from pathlib import Path
from typing import NoReturn

from dlctl.memory.analysis.entry import connect_to_launcher, exit_now

# The trace takes no GPU, and starts no run in an experiment tracker.
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}


def main() -> NoReturn:
    lines, outgoing = connect_to_launcher()
    os.environ.update(_VARIABLES)
    sys.dont_write_bytecode = True
    gc.disable()  # the collector would take a fifth of torch's import time, and find no garbage
    import torch._dynamo  # noqa: F401  # optimizers import it, and it must load outside the trace

    from dlctl.memory import messages
    from dlctl.memory.script.runner import ScriptRunner

    gc.freeze()
    gc.enable()

    def reply_and_exit(reply: messages.Reply) -> NoReturn:
        outgoing.write(messages.encode(reply))
        outgoing.flush()
        exit_now()

    request = messages.decode_request(lines.get())
    assert isinstance(request, messages.ScriptRequest)
    ScriptRunner(request, Path(sys.argv[1]), reply_and_exit).run()
