"""Hooks for tests, which record what a worker sees or make it misbehave."""

import atexit
import gzip
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from pathlib import Path

import psutil
import torch

import dlctl


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "a hook waited for a minute"
        time.sleep(0.005)


def worker_state(context):
    return context._record.__self__


def has_checkpoint(folder):
    # The upgrade tests load this module with dlctl 0.1.0, which has no such package.
    from dlctl.protocol.checkpoint_layout import list_parts

    return any(
        parts.keys() >= set(manifest["needs"])
        for parts in list_parts(folder).values()
        for manifest in parts.values()
        if "needs" in manifest
    )


class Diary(dlctl.Hook):
    """Records what its worker sees during training, and writes it to diary-RANK.json."""

    def __init__(self):
        self.notes = {"calls": [], "seen": [], "norms": [], "rates": [], "losses": []}

    def pre_update(self, context):
        gradients = [each.grad for each in context.model.parameters() if each.grad is not None]
        self.notes["norms"].append(float(torch.nn.utils.get_total_norm(gradients)))
        self.notes["rates"].append(context.optimizer.param_groups[0]["lr"])

    def post_update(self, context):
        self.notes["losses"].append(context.loss)
        if context.batch is not None:
            self.notes["seen"] += (context.batch[0][:, 0] * 64).round().long().tolist()

    def on_round(self, context):
        self.notes["calls"].append(["round", context.epoch, context.step])

    def on_eval(self, context):
        self.notes["calls"].append(["eval", context.epoch, context.step])

    def on_epoch(self, context):
        self.notes["calls"].append(["epoch", context.epoch, context.step])

    def on_end(self, context):
        context.log(answer=torch.tensor(42 + context.rank))
        self.notes |= {
            "model": type(context.model).__name__,
            "world_size": context.world_size,
            "metrics": context.metrics,
            "weights": [each.double().sum().item() for each in context.model.state_dict().values()],
            "threads": torch.get_num_threads(),
            "environment": {k: v for k, v in os.environ.items() if k.startswith(("DLCTL", "MY_"))},
            "lengths": {k: len(v) for k, v in os.environ.items() if k.startswith("SECRET")},
            "files": sorted(os.listdir()),
            "folder": os.getcwd(),
            "dlctl": dlctl.__file__,
        }
        (context.output_dir / f"diary-{context.rank}.json").write_text(json.dumps(self.notes))
        (context.output_dir / "same.txt").write_text("same")
        (context.output_dir / "rank.txt").write_text(str(context.rank))
        print(f"farewell from rank {context.rank}")


class LogsGradientOrder:
    """Appends the worker's rank to a shared file each time that it has a gradient ready."""

    def __init__(self, log):
        self.log = log

    def pre_update(self, context):
        with open(self.log, "a") as log:
            log.write(f"{context.rank}\n")


class At:
    """Calls its method `do` on one worker after one step. With a `mark` file, it does so once."""

    def __init__(self, do, rank=1, step=2, mark=None):
        self.do, self.rank, self.step, self.mark = do, rank, step, mark and Path(mark)

    def post_update(self, context):
        if (context.rank, context.step) == (self.rank, self.step):
            if self.mark and self.mark.exists():
                return
            if self.mark:
                self.mark.touch()
            getattr(self, self.do)(context)

    def sleep_briefly(self, context):
        time.sleep(1.5)

    def sleep(self, context):
        time.sleep(600)

    def fill_disk(self, context):
        worker_state(context).checkpoints.storage.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    def kill_ps(self, context):
        wait_until(lambda: has_checkpoint(worker_state(context).checkpoints.storage.folder))
        siblings = psutil.Process().parent().children()
        max(siblings, key=lambda each: (each.create_time(), each.pid)).kill()
        time.sleep(600)

    def poison(self, context):
        next(context.model.parameters()).detach()[0] = float("inf")

    def stop(self, context):
        context.stop()

    def fail(self, context):
        raise ValueError("the kettle is empty")

    def die(self, context):
        os.kill(os.getpid(), signal.SIGKILL)

    def leave(self, context):
        os._exit(0)

    def linger(self, context):
        """Starts a daemon, which must not outlive the run either, and then never returns."""
        sleeper = [sys.executable, "-c", "import os, time; os.fork() or time.sleep(600)"]
        subprocess.run(sleeper, start_new_session=True, check=True)
        print("lingering")
        time.sleep(600)


class WaitsForFetch:
    """Holds training after `step`, until the launcher has fetched a checkpoint to `folder`."""

    def __init__(self, folder, step):
        self.folder, self.step = Path(folder), step

    def post_update(self, context):
        if context.step == self.step:
            wait_until(lambda: has_checkpoint(self.folder))


class Average:
    """Keeps the mean of a weight over all steps, and puts it in the model at the end."""

    def __init__(self):
        self.state = {"steps": 0, "sum": 0}

    def post_update(self, context):
        self.state["steps"] += 1
        self.state["sum"] += context.model[-1].bias.detach()

    def on_end(self, context):
        context.model[-1].bias.data = self.state["sum"] / self.state["steps"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class CountsSteps:
    """Counts the steps and sums their learning rates, as state that checkpoints hold."""

    def __init__(self):
        self.totals = {"steps_seen": 0, "sum_of_rates": 0}

    def pre_update(self, context):
        self.totals["steps_seen"] += 1
        self.totals["sum_of_rates"] += context.optimizer.param_groups[0]["lr"]

    def on_end(self, context):
        context.log(**self.totals)

    def state_dict(self):
        return self.totals

    def load_state_dict(self, state):
        self.totals = state


class Unsaveable(Average):
    def state_dict(self):
        return {"file": sys.stdout}


class Until:
    """Slows each step down, and stops training once the file exists."""

    def __init__(self, file, pause=0.02):
        self.file, self.pause = Path(file), pause

    def post_update(self, context):
        time.sleep(self.pause)
        if context.rank == 0:
            print(f"step {context.step} of generation {os.environ['DLCTL_GENERATION']}")
        if self.file.exists():
            context.stop()


class Thaw:
    """Unfreezes the first layer after the first epoch."""

    def on_epoch(self, context):
        if context.epoch == 0:
            context.model[0].requires_grad_(True)
            context.optimizer.add_param_group({"params": list(context.model[0].parameters())})


class WritesOnFinalize:
    """Writes a file when it is finalized. It is in a reference cycle."""

    def __init__(self, path):
        self.path, self.itself = path, self

    def __del__(self):
        self.path.write_text(json.loads('"kept"'))


class LeavesFilesOpen:
    """Leaves its files to be written and closed when the interpreter exits."""

    def on_end(self, context):
        global packed, farewell
        folder = context.output_dir
        self.unclosed = (folder / "unclosed").open("w")
        packed = gzip.open(folder / "global.gz", "wt")  # noqa: SIM115
        self.packed = gzip.open(folder / "own.gz", "wt")  # noqa: SIM115
        for file in (self.unclosed, packed, self.packed):
            file.write("kept")
        self.temporary = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
        farewell, self.farewell = (
            WritesOnFinalize(folder / "global"),
            WritesOnFinalize(folder / "own"),
        )
        atexit.register((folder / "at exit").write_text, "kept")
        threading.Timer(0.3, (folder / "thread").write_text, ["kept"]).start()


class KeepsFileOpen:
    """Writes each step's number to a file that it keeps open."""

    file = None

    def post_update(self, context):
        self.file = self.file or (context.output_dir / "steps").open("a")
        self.file.write(f"{context.step} ")


class ChangesStrides:
    """Keeps a weight's values, and changes their memory layout."""

    def __init__(self, gaps):
        self.gaps = gaps

    def post_update(self, context):
        weight = context.model[0].weight
        by_column = weight.data.T.contiguous().T
        weight.data = weight.data.repeat_interleave(2, 1)[:, ::2] if self.gaps else by_column


class IsFused:
    def on_end(self, context):
        context.log(fused=int(bool(context.optimizer.param_groups[0]["fused"])))


class Misspelt(dlctl.Hook):
    def on_epoch_end(self, context):
        pass


class CountsWaits:
    """Counts the calls that wait for the GPU in the third step, as torch reports them."""

    def post_update(self, context):
        if context.step == 2:
            self.catching = warnings.catch_warnings(record=True)
            self.caught = self.catching.__enter__()
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("always")
        elif context.step == 3:
            torch.cuda.set_sync_debug_mode("default")
            self.catching.__exit__(None, None, None)
            notes = {
                "waits": sum("called a synchronizing" in str(w.message) for w in self.caught),
                "fused": context.optimizer.param_groups[0]["fused"],
                "batch": context.batch[0].device.type,
                "device": context.device.type,
            }
            (context.output_dir / f"diary-{context.rank}.json").write_text(json.dumps(notes))


class MovingAverage:
    average = None

    def post_update(self, context):
        weight = next(context.model.parameters()).detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.1)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Receipts:
    """Writes a file for every hook call. Rank 0 dies once, in the call that `fatal` names."""

    def __init__(self, fatal=None, mark=None):
        self.fatal, self.mark = fatal, mark

    def write(self, name, context):
        if context.rank == 0 and name == self.fatal and not os.path.exists(self.mark):
            Path(self.mark).touch()
            time.sleep(0.3)  # Let the other worker finish its own call.
            os.kill(os.getpid(), signal.SIGKILL)
        (context.output_dir / f"{name} on {context.rank}").touch()

    def post_update(self, context):
        self.write(f"step {context.step}", context)

    def on_round(self, context):
        self.write(f"round {context.step}", context)

    def on_eval(self, context):
        self.write(f"eval {context.step}", context)

    def on_epoch(self, context):
        self.write(f"epoch {context.epoch}", context)

    def on_end(self, context):
        self.write("end", context)


class KeepsArchivesOpen:
    """Keeps archives open, which are valid only once they are closed."""

    files = None

    def post_update(self, context):
        if not self.files:
            self.files = (
                gzip.open(context.output_dir / "steps.gz", "wt"),  # noqa: SIM115
                zipfile.ZipFile(context.output_dir / "steps.zip", "w"),
                WritesOnFinalize(context.output_dir / "farewell"),
            )
        self.files[0].write(f"{context.step} ")
        self.files[1].writestr(str(context.step), "")
