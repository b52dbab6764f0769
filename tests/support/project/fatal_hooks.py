"""Hooks that make a worker fail at a chosen point."""

import itertools
import os
import signal
from pathlib import Path

from dlctl.protocol import checkpoint_layout
from dlctl.training.checkpoints import storage
from dlctl.training.checkpoints.storage import CheckpointStorage

_OWNERS = {
    "CheckpointStorage": CheckpointStorage,
    "checkpoint_layout": checkpoint_layout,
    "storage": storage,
}


class DiesWhileSaving:
    """Kills its worker once, at the `call`th call of the function that `point` names."""

    def __init__(self, point, mark, rank=0, call=1):
        owner, _, name = point.partition(".")
        owner = _OWNERS[owner]
        real, calls = getattr(owner, name), itertools.count(1)

        def fatal(*args, **kwargs):
            if os.environ["RANK"] == str(rank) and next(calls) == call and not os.path.exists(mark):
                Path(mark).touch()
                if name == "write_tensors":
                    args[0].write(b"half of a part")
                    args[0].flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        setattr(owner, name, fatal)

    def on_end(self, context):
        pass


class FailsIn:
    """Raises an error in the hook method `point`, at this step."""

    def __init__(self, point, step):
        def fail(context):
            if context.step == step:
                raise ValueError("the kettle is empty")

        setattr(self, point, fail)


class BlocksOutputs:
    """In the first launch, puts a broken symlink where the run folder's outputs/ belongs."""

    def __init__(self, path):
        self.path = path

    def on_end(self, context):
        if os.environ["DLCTL_GENERATION"] == "0":
            Path(self.path, "outputs").symlink_to("nowhere")
